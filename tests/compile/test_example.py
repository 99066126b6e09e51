import re
import runpy
from pathlib import Path


def test_the_example_learns_the_same_both_ways(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "compiling.py"))
    step, graph, accuracy = map(float, re.findall(r"\d\.\d+", capsys.readouterr().out))
    assert step == graph < 0.1 and accuracy > 0.97
