"""`dcgl fmt`."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from dcgl.cli import main
from dcgl.syntax.formatter import format_text

NAMES = [f"name{index:03}" for index in range(20)]
SUM = " + ".join(NAMES[:9])

LAYOUTS = {
    "": "",
    "\n\n  # only\n\n": "# only\n",
    "node  y~Normal( a,b )<-a,x1 .. x3 with  seed=1": "node y ~ Normal(a, b) <- a, x1..x3 with seed = 1\n",
    "node(a,b)from(c)": "node (a, b) from (c)\n",
    "node y=- a ^ - 2--b*+c< -1": "node y = -a^-2 - -b * +c < -1\n",
    "node y=if(a)then-1 else not(b in[1,2,])": "node y = if (a) then -1 else not (b in [1, 2,])\n",
    "query q=E (y [t=r . t]|do (z~Bernoulli(.5)))": "query q = E(y[t = r.t] | do(z ~ Bernoulli(.5)))\n",
    """data 'a#b'  missing['"','x']""": """data "a#b" missing ['"', "x"]\n""",
    "edge a--b\nconfounder a<->b\nassume linear(a->b)": "edge a -- b\nconfounder a <-> b\nassume linear(a -> b)\n",
    "  node a\n\n\n\n  # b\n  node b\n": "node a\n\n# b\nnode b\n",
    "node a #1\nnode 温度   # 2\nnode c\nnode long # 3": "node a     #1\nnode 温度  # 2\nnode c\nnode long  # 3\n",
    "query a=1\nquery `b =`=2\n\nquery c=3": "query a     = 1\nquery `b =` = 2\n\nquery c = 3\n",
    "query q = v # one\n\n # two\n for v in [\n1,\n     2\n   ]": (
        "query q = v  # one\n    # two\n    for v in [\n        1,\n        2\n    ]\n"
    ),
    f"node y <- {','.join(NAMES)}": f"node y <- {', '.join(NAMES[:12])},\n    {', '.join(NAMES[12:])}\n",
    f"query q = E({SUM} | do(t = v)) for v in 1..3": f"query q = E({SUM} | do(t = v))\n    for v in 1..3\n",
}


@pytest.mark.parametrize(("text", "formatted"), LAYOUTS.items(), ids=range(len(LAYOUTS)))
def test_layout(text, formatted):
    assert format_text(text) == formatted
    assert format_text(formatted) == formatted


def test_check_writes_nothing_and_a_rewrite_keeps_mode_and_line_ends(cli):
    Path("models").mkdir()
    model = Path("models/m.dcg")
    model.write_bytes(b"node a,b\r\n")
    model.chmod(0o640)
    assert cli("fmt", "--check", "models").exit_code == 1
    assert "-node a,b\n+node a, b\n" in cli("fmt", "--diff", model).stdout
    assert model.read_bytes() == b"node a,b\r\n"
    assert cli("fmt", model).exit_code == 0
    assert (model.read_bytes(), model.stat().st_mode & 0o777) == (b"node a, b\r\n", 0o640)
    assert cli("fmt", "--check", model).exit_code == 0


def test_a_model_that_does_not_parse_is_left_alone_and_the_next_is_formatted(cli):
    Path("bad.dcg").write_text("node a,,b")
    Path("good.dcg").write_text("node y<-undeclared")
    result = cli("fmt", "bad.dcg", "absent.dcg", "good.dcg")
    assert result.exit_code == 1
    assert "bad.dcg:1:8" in result.stderr and "cannot read absent.dcg" in result.stderr
    assert (Path("bad.dcg").read_text(), Path("good.dcg").read_text()) == ("node a,,b", "node y <- undeclared\n")


def test_standard_input_goes_to_standard_output():
    assert CliRunner().invoke(main, ["fmt", "-"], input="node é,b".encode()).stdout_bytes == "node é, b\n".encode()
