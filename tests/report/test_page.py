from collections import Counter, OrderedDict
from html.parser import HTMLParser

from torch import nn
from toys import BN, conv, images, randomise

import normopt

NAME = '<script>alert("x")</script>'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    model = randomise(type(NAME, (nn.Sequential,), {})(OrderedDict({NAME: conv(), "bn": BN(8), "act": nn.ReLU()})))
    result = normopt.convert(model, (images(),), "onnx")
    result.save(tmp_path, [])
    page = Page((tmp_path / "report.html").read_text())
    assert not page.tags["script"] and not page.attributes & {"src", "href"}
    assert page.tags["circle"] == len(result.report.verdict.sites) == 3
    assert f"folded into {NAME}" in page.text and "passed" in page.text
