"""The benchmark still runs, and both of its contenders do the same work. Nothing is timed."""

import importlib
from argparse import Namespace

from tests.support import ROOT


def test_rcnn_and_its_peer_find_as_many_objects(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    benchmark = importlib.import_module("benchmark")
    options = Namespace(model="faster", size=[64, 64], device="cpu", precision="fp32")
    examples = list(benchmark.examples_of(options.size, 1))
    assert benchmark.ours(options, "infer", examples)() == benchmark.theirs(options, "infer", examples, "stock")() > 0
