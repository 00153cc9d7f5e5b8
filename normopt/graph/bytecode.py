"""A function's instructions, spelt alike in every version of Python. Nothing else asks `dis` for them."""

import dis
import functools
import itertools
import platform
from collections.abc import Iterator
from types import CodeType

from normopt.errors import InputError

# Those of Python 3.11 to 3.14. Any other could name a layer, write to a tensor or return, and nobody would notice.
_KNOWN = frozenset(
    """
    ASYNC_GEN_WRAP BEFORE_ASYNC_WITH BEFORE_WITH BINARY_OP BINARY_SLICE BINARY_SUBSCR BUILD_CONST_KEY_MAP
    BUILD_INTERPOLATION BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE BUILD_STRING BUILD_TEMPLATE BUILD_TUPLE CALL
    CALL_FUNCTION_EX CALL_INTRINSIC_1 CALL_INTRINSIC_2 CALL_KW CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW COMPARE_OP
    CONTAINS_OP CONVERT_VALUE COPY COPY_FREE_VARS DELETE_ATTR DELETE_DEREF DELETE_FAST DELETE_GLOBAL DELETE_NAME
    DELETE_SUBSCR DICT_MERGE DICT_UPDATE END_ASYNC_FOR END_FOR END_SEND EXTENDED_ARG FORMAT_SIMPLE FORMAT_VALUE
    FORMAT_WITH_SPEC FOR_ITER GET_AITER GET_ANEXT GET_AWAITABLE GET_ITER GET_LEN GET_YIELD_FROM_ITER IMPORT_FROM
    IMPORT_NAME IMPORT_STAR IS_OP JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD JUMP_IF_FALSE_OR_POP
    JUMP_IF_TRUE_OR_POP KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_ATTR LOAD_BUILD_CLASS
    LOAD_CLASSDEREF LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF LOAD_FAST LOAD_FAST_AND_CLEAR
    LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK LOAD_FAST_LOAD_FAST LOAD_FROM_DICT_OR_DEREF
    LOAD_FROM_DICT_OR_GLOBALS LOAD_GLOBAL LOAD_LOCALS LOAD_METHOD LOAD_NAME LOAD_SMALL_INT LOAD_SPECIAL LOAD_SUPER_ATTR
    MAKE_CELL MAKE_FUNCTION MAP_ADD MATCH_CLASS MATCH_KEYS MATCH_MAPPING MATCH_SEQUENCE NOP NOT_TAKEN POP_EXCEPT
    POP_ITER POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE POP_TOP PRECALL
    PREP_RERAISE_STAR PRINT_EXPR PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS RERAISE RESUME RETURN_CONST RETURN_GENERATOR
    RETURN_VALUE SEND SETUP_ANNOTATIONS SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE STORE_ATTR STORE_DEREF STORE_FAST
    STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST STORE_GLOBAL STORE_NAME STORE_SLICE STORE_SUBSCR SWAP TO_BOOL
    UNARY_INVERT UNARY_NEGATIVE UNARY_NOT UNARY_POSITIVE UNPACK_EX UNPACK_SEQUENCE WITH_EXCEPT_START YIELD_VALUE
    """.split()  # noqa: SIM905
)
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_SYNONYMS = {
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_COMMON_CONSTANT": "LOAD_CONST",
}
_METHODS = {"LOAD_ATTR": "LOAD_METHOD", "LOAD_SUPER_ATTR": "LOAD_SUPER_METHOD"}


@functools.lru_cache(maxsize=1024)
def instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    """Without prefixes and superinstructions. `x.name(...)` has a LOAD_METHOD, as in Python 3.11."""
    steps, offset = [], None
    for step in dis.get_instructions(code):
        if step.opname not in _KNOWN:
            raise InputError(
                f"normopt cannot read what Python {platform.python_version()} makes of {code.co_qualname} "
                f"(the instruction {step.opname}). Use Python 3.11 to 3.14, or a later normopt."
            )
        offset = step.offset if offset is None else offset  # a jump goes to the first prefix
        if step.opname != "EXTENDED_ARG":
            steps.append(step._replace(offset=offset, opname=_name(step)))
            offset = None
    return tuple(part for step, after in itertools.pairwise([*steps, steps[-1]]) for part in _parts(step, after))


def start(step: dis.Instruction) -> tuple[int | None, int | None]:
    """The line and column of its expression, where they are known."""
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def _name(step: dis.Instruction) -> str:
    if step.opname in _METHODS and "NULL|self" in step.argrepr:
        return _METHODS[step.opname]
    return _SYNONYMS.get(step.opname, step.opname)


def _parts(step: dis.Instruction, after: dis.Instruction) -> Iterator[dis.Instruction]:
    """A pair has the position of its first half. The second starts where a call of it, or its attribute, does."""
    if step.opname not in _PAIRS:
        yield step
        return
    line = start(step)[0]
    is_continued = after.opname in ("LOAD_ATTR", "LOAD_METHOD", "PUSH_NULL") and start(after)[0] == line
    positions = step.positions, dis.Positions(line, line, start(after)[1] if is_continued else None)
    for n, name in enumerate(_PAIRS[step.opname]):
        yield step._replace(
            opname=name, opcode=dis.opmap[name], argval=step.argval[n], offset=step.offset + n, positions=positions[n]
        )
