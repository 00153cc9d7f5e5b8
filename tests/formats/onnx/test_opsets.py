"""A file holds only what its opset defines."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxscript import ir

from normopt import ExportError
from normopt.formats.onnx.opsets import set_opset


def graph(body, inputs="float[2, 3, 4, 5] x"):
    """As the exporter leaves it for opset 18."""
    return ir.from_proto(
        onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> g ({inputs}) => (y) {{{body}}}')
    )


@pytest.mark.parametrize("opset", [17, 18])
def test_circular_padding_becomes_slices(opset):
    model = graph('p = Constant<value = int64[8] {0, 0, 1, 0, 0, 0, 2, 3}>() y = Pad<mode = "wrap">(x, p)')
    set_opset(model, opset)
    assert "Pad" not in [node.op_type for node in model.graph]
    x = np.random.default_rng(0).random((2, 3, 4, 5), np.float32)
    [y] = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, {"x": x})
    assert np.array_equal(y, np.pad(x, [(0, 0), (0, 0), (1, 2), (0, 3)], "wrap"))


@pytest.mark.parametrize("opset", [17, 18])
@pytest.mark.parametrize(
    ("body", "inputs", "fault", "needed"),
    [
        ("y = GridSample(x, g)", "float[1, 1, 2, 2, 2] x, float[1, 2, 2, 2, 3] g", "GridSample on 5 axes", 20),
        ('y = Pad<mode = "wrap">(x, p)', "float[4] x, int64[2] p", "Pad with the mode 'wrap'", 19),
        (
            'y = Resize<coordinate_transformation_mode = "half_pixel_symmetric">(x, , s)',
            "float[4] x, float[1] s",
            "Resize",
            19,
        ),
        ("y = AveragePool<kernel_shape = [2], dilations = [2]>(x)", "float[1, 1, 4] x", "'dilations'", 19),
        ("y = DeformConv(x, x, x)", "float[1, 2, 1, 1] x", "DeformConv", 19),
        ("y = IsInf(x)", "float16[4] x", "IsInf on float16", 20),
    ],
)
def test_what_came_later_is_refused_with_the_opset_that_has_it(body, inputs, fault, needed, opset):
    with pytest.raises(ExportError, match=f"{fault}.* needs opset {needed}; pass --opset {needed}"):
        set_opset(graph(body, inputs), opset)


def test_a_scalar_fill_gets_the_axis_that_its_schema_asks_for():
    model = graph("y = ConstantOfShape<value = float {2}>(s)", "int64[1] s")
    set_opset(model, 23)
    assert list(model.graph[0].attributes.get_tensor("value").shape) == [1]
    [y] = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, {"s": np.array([3])})
    assert y.tolist() == [2, 2, 2]
