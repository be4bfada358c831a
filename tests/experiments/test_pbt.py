"""Population-based training."""

import json
import shutil

import jax
import numpy as np
import pytest

import eqxrl
from eqxrl.experiments.pbt import copies, perturbed
from eqxrl.settings import Limits
from tests.helpers import SMALL_AGENTS, assert_identical, assert_same_runs, compilations, python
from tests.toy_envs import Match

AGENT = SMALL_AGENTS["ppo"](Match(), total_timesteps=3072, anneal_lr=False)
SEARCH = {
    "sweep": {"lr": "loguniform(1e-7,2e-3)", "gae_lambda": "uniform(0.9,1)"},
    "trials": 8,
    "seeds": 2,
    "block_width": 3,  # so that populations span blocks, and the last block is short
    "eval_episodes": 4,
}


def breed(out=None, **options):
    return eqxrl.run(AGENT, out=out, **SEARCH | {"pbt_rounds": 8} | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    breed(folder := tmp_path_factory.mktemp("bred"), snapshots=8)
    return folder


@pytest.fixture(scope="module")
def bred(folder):
    return eqxrl.load_runs(folder)


def test_the_worst_quarter_copies_the_best_and_the_broken_always_do():
    def pairs(*scores):
        return dict(copies(np.array(scores, float), np.random.default_rng(0)))

    assert pairs(3, 1, 9, 5) == {1: 2}
    assert pairs(-np.inf, np.nan, -np.inf, 5, 2) in [{0: x, 2: y} for x in (3, 4) for y in (3, 4)]
    assert pairs(7, 7, 7, 7) == pairs(np.nan, 1) == pairs(-np.inf, -np.inf) == {}


def test_a_setting_moves_by_a_fifth_within_its_range_or_is_drawn_anew():
    rng, share = np.random.default_rng(0), Limits(at_least=0, at_most=1)
    assert {perturbed(0.99, [0.5], share, rng) for _ in range(50)} == {0.5, 0.792, 0.995}
    assert {perturbed(1.0, [0.5], share, rng) for _ in range(50)} == {0.5, 0.8, 1}


@pytest.mark.slow
def test_it_beats_the_same_population_left_alone_and_compiles_no_more(bred):
    jax.clear_caches()
    with compilations() as plain:
        alone = breed(pbt_rounds=0, winner_seeds=0)
    jax.clear_caches()
    with compilations() as seen:
        again = breed()
    assert sorted(seen) == sorted(plain)
    assert_identical([x.policy for x in again], [x.policy for x in bred])
    assert alone.configs == bred.configs
    left, tuned = (np.mean([run.last_tenth() for run in runs]) for runs in (alone, bred))
    assert (left < 0.7, tuned > 0.9) == (True, True)


def test_a_member_continues_from_the_weights_that_its_lineage_names(bred, folder):
    """One of them copies at a rate so low that its weights then barely move."""
    checked = 0
    for run in bred:
        lineage, rates = bred.lineage(run), bred.schedule(run)["lr"]
        assert lineage[-1] == run.config
        assert rates[0] == np.float32(bred.configs[lineage[0]]["lr"])
        assert set(np.flatnonzero(np.diff(rates))) <= set(np.flatnonzero(np.diff(lineage)))
        for point in np.flatnonzero(~np.isnan(run.metrics["pbt_copied"])):
            if run.metrics["pbt/lr"][point] < 1e-5:
                donor = bred[int(run.metrics["pbt_copied"][point]), run.seed]
                step = run.steps[point - 1]
                pair = donor.snapshots[step], run.snapshots[step + 384]
                for one, other in zip(*(jax.tree.leaves(x.network) for x in pair), strict=True):
                    np.testing.assert_allclose(one, other, atol=1e-3)
                checked += 1
    assert checked
    assert (folder / "population.png").exists()
    assert list(eqxrl.compare(folder).scores) == [f"{folder.name} best member"]


@pytest.mark.parametrize(
    "step", [1152 + 128, *(pytest.param(x, marks=pytest.mark.slow) for x in (768, 3072))]
)
def test_it_resumes_bit_for_bit_though_a_block_lacks_its_latest_checkpoint(step, bred, tmp_path):
    def stop(chunk):
        if chunk.step >= step and (step < 3072 or chunk.config == 7):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        breed(tmp_path, callback=stop, checkpoint_seconds=0)
    assert "pbt/lr" in eqxrl.load_runs(tmp_path)[7, 1].metrics
    whole = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-whole"))
    last = sorted(tmp_path.glob("checkpoint/block5-*"), key=lambda path: (len(path.name), path))
    last[-1].unlink()
    for out in (whole, tmp_path):
        assert_same_runs(breed(out, resume=True), bred)


class Fragile(eqxrl.PPO):
    def step(self, state, iteration, key):
        state, report = super().step(state, iteration, key)
        factor = jax.numpy.where(self.lr > 1, np.nan, 1)
        network = jax.tree.map(lambda leaf: leaf * factor, state.learner.network)
        return state._replace(learner=state.learner.with_network(network)), report


def test_a_member_that_diverges_is_replaced():
    agent = Fragile(Match(), **SMALL_AGENTS["ppo"].keywords | {"total_timesteps": 256})
    runs = eqxrl.run(
        agent, sweep={"lr": [1e-3, 2, 3e-3]}, pbt_rounds=2, eval_points=2, eval_episodes=4
    )
    assert runs[1, 0].metrics["pbt_copied"][1] in (0, 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sweep": None, "trials": None}, "needs a population"),
        ({"sweep": {"update_epochs": "choice(1,2)"}}, "differ in update_epochs"),
        ({"sweep": {"env_params.prize": "uniform(1,2)"}}, "differ in env_params.prize"),
        ({"winner_seeds": 2}, "winner_seeds"),
        ({"pbt_rounds": 25}, "only 24"),
        ({"eval_points": 4}, "only 4 that are evaluated"),
    ],
)
def test_what_is_no_population_is_refused(options, words, tmp_path):
    with pytest.raises(eqxrl.InputError, match=words):
        breed(tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


ON_TWO_DEVICES = """
import sys, jax
jax.config.update("jax_num_cpu_devices", 2)
from tests.experiments.test_pbt import breed
breed(sys.argv[1])
"""


@pytest.mark.slow
def test_a_population_spans_devices(bred, tmp_path):
    python("-c", ON_TWO_DEVICES, tmp_path)
    assert len(json.loads((tmp_path / "summary.json").read_text())["devices"]) == 2
    assert_same_runs(eqxrl.load_runs(tmp_path), bred)
