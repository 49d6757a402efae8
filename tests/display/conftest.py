from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest

VOID = {"br", "meta", "input"}


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in VOID:
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


@pytest.fixture(scope="session")
def parse():
    """HTML to an element tree."""

    def run(markup):
        parser = Parser()
        parser.feed(f"<root>{markup}</root>")
        return parser.tree.close()

    return run
