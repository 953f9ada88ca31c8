import runpy
from pathlib import Path


def test_the_walk_leads_from_a_cell_to_a_kernel_and_to_c(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "docs/walk.py"))
    printed = capsys.readouterr().out
    for stage in ("= tanh(", "= tanh_back(", "product tanh", "net_tanh("):
        assert stage in printed
