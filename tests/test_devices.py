"""A device that is not there is an error, and tensors take their device from the data and the module."""

from dataclasses import is_dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import KIDNEY
from torch.overrides import TorchFunctionMode

import dcgl

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(("device", "words"), [("cuda:99", "not available"), ("abacus", "no device called abacus")])
def test_a_device_that_is_not_there(cli, device, words):
    result = cli("run", KIDNEY, "--device", device, "--json")
    assert result.exit_code == 1
    assert words in result.json["diagnostics"][0]["message"]
    with pytest.raises(ValueError, match=words):
        dcgl.load(KIDNEY).fit(device=device)


def test_a_module_computes_on_the_device_that_it_is_moved_to():
    """The meta device has no values, so it serves for the families and conditioners that never branch on one."""
    x, e = np.random.default_rng(0).normal(size=(2, 100))
    frame = pd.DataFrame({"x": x, "kind": np.array(["a", "b", "c"])[np.arange(100) % 3], "y": x**2 + e})
    model = "set conditioner = network\nnode x ~ Normal\nnode kind <- x\nnode z = 2 * x\nnode y ~ Normal <- z, kind"
    module = dcgl.parse(model).fit(frame).module.to("meta")
    results = [module.loglk(frame), *module.sample(3).values(), *module.counterfactual(frame, {"x": 1}).values()]
    assert all(tensor.is_meta for tensor in [*results, *module.state_dict().values()])


def hidden_tensors(thing):
    """The tensors within a module that `.to` would miss."""
    if isinstance(thing, torch.Tensor):
        return [] if thing.is_meta else [thing]
    if isinstance(thing, dict | list | tuple):
        return [
            found for part in (thing.values() if isinstance(thing, dict) else thing) for found in hidden_tensors(part)
        ]
    return hidden_tensors(vars(thing)) if isinstance(thing, torch.nn.Module) or is_dataclass(thing) else []


class NoMetaTensors(TorchFunctionMode):
    """Fails at the call that makes one, since some operations take a meta tensor without complaint."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not (isinstance(result, torch.Tensor) and result.is_meta)
        return result


def mixed_table():
    rng = np.random.default_rng(0)
    x, u, e, f, g = rng.normal(size=(5, 120))
    kind, t = rng.choice(["a", "b", "c"], 120), 1 * (x + e > 0)
    columns = {"x": x, "kind": kind, "t": t, "y": x**2 + t + f, "n": rng.poisson(1 + t), "s": np.exp(x + g) * t}
    return pd.DataFrame(columns | {"gappy": np.where(u > 1, np.nan, x), "d": x + u + e, "o": x + 2 * u + e + f})


CASES = {
    "chosen": (
        "node x, kind\nnode t <- x\nnode y <- t, x, kind\nnode n <- t",
        ["ate(t, y)", "median(y | do(t = 1))", "E(t[x = 1] | t = 0, x = 0)", "E(x | y > 1)", "variance_due_to(t, y)"],
    ),
    "families": (
        "node x ~ Empirical\nnode y ~ Flow <- x\nnode s ~ Mixture(Point(0), Gamma) <- x\nnode d ~ StudentT <- x",
        ["P(y + s + d > 1 | do(x = 0))"],
    ),
    "written": (
        "param k\nnode x ~ Normal(0, 1)\nnode t ~ Bernoulli(sigmoid(k * x))\nnode y ~ Normal(if t then 1 else 0) <- t",
        ["k", "E(x | y = 1)"],
    ),
    "missing": ("node gappy\nnode t <- gappy\nnode y ~ Normal <- t, gappy", ["ate(t, y)"]),
    "confounded": (
        "set conditioner = linear\nnode x\nnode d ~ Normal <- x\nnode o ~ Normal <- d\nconfounder d <-> o",
        ["ate(d, o) assuming linear(d -> o)", "ate(d, o) assuming model"],
    ),
    "latent splines": (
        "node x\nnode d ~ Normal <- x\nnode o ~ Normal <- d\nconfounder d <-> o",
        ["ate(d, o) assuming model"],
    ),
    "anova": ("node x, d\nnode y ~ Normal <- x, d with conditioner = anova", ["E(y[x = 1])"]),
    "boundary": ("node x, d\nnode y ~ Normal <- x, d with conditioner = boundary", ["E(y[x = 1])"]),
}


@pytest.mark.parametrize(("model", "queries"), CASES.values(), ids=CASES)
def test_no_tensor_is_made_on_the_default_device(model, queries, tmp_path, monkeypatch):
    """With meta as the default, a tensor that does not take its device from the data is made there."""
    if model is CASES["latent splines"][0]:
        monkeypatch.setattr("dcgl.estimation.latent.fitting.MAX_ROWS_BY_FOLD", 100)
    model, frame = dcgl.parse(model), mixed_table()
    with torch.device("meta"), NoMetaTensors():
        fit = model.fit(frame)
        assert np.isfinite([fit.query(query).value for query in queries]).all()
        fit.save(tmp_path / "model.fit")
        module = model.load_fit(tmp_path / "model.fit", frame).module
        assert module.loglk(module.counterfactual(module.sample(5))).isfinite().all()
    assert not hidden_tensors(module.to("meta"))


@needs_gpu
def test_a_table_of_counts_on_a_gpu(cli):
    answers = {query["name"]: query for query in cli("run", KIDNEY, "--device", "cuda", "--json").json["queries"]}
    assert answers["caused"]["results"][0]["value"] == pytest.approx(357 / 700 * 81 / 87 + 343 / 700 * 192 / 263)


@needs_gpu
def test_a_fit_made_on_a_gpu_answers_there_and_on_the_cpu(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    t = rng.random(2000) < 1 / (1 + np.exp(-x))
    frame = pd.DataFrame({"x": x, "t": t, "y": x**2 + t * (1 + x) + 0.5 * rng.normal(size=2000)})
    model = dcgl.parse("node x\nnode t <- x\nnode y <- t, x")
    fit = model.fit(frame, device="cuda")
    assert all(parameter.is_cuda for parameter in fit.module.parameters())
    assert (value := fit.query("ate(t, y)").value) == pytest.approx(1, abs=0.15)
    fit.save(tmp_path / "model.fit")
    assert model.load_fit(tmp_path / "model.fit", frame).query("ate(t, y)").value == pytest.approx(value, abs=1e-3)
