"""`compare`, in Python and as a command: its scores, its statistics and its files."""

import contextlib
import dataclasses
import re

import numpy as np
import pytest

import eqxrl
from eqxrl.ranking import rank
from eqxrl.report.findings import IQM
from eqxrl.report.tables import print_results
from tests.helpers import SMALL_AGENTS
from tests.made_up_runs import POINTS, changed, made_up, stopped
from tests.toy_envs import Match

SLOW = made_up({"Pong": [-30, 0], "Maze": [10, 30]})
FAST = made_up({"Pong": [10, 50], "Maze": [50, 90]})
AGENT = SMALL_AGENTS["dqn"](Match(), total_timesteps=4000, epsilon_anneal_time=1000)
REFERENCE = {"Pong": (-20, 20), "Maze": (0, 100)}


def statistics(comparison):
    rows = comparison.to_frame().itertuples()
    return {(row.method, row.env or row.statistic): row.value for row in rows}


def test_references_give_the_scale_of_the_gap_and_the_profile():
    found = statistics(eqxrl.compare({"slow": SLOW, "fast": FAST}, reference=REFERENCE))
    # Normalised, slow has -0.25, 0.5, 0.1 and 0.3, and fast has 0.75, 1.75, 0.5 and 0.9.
    assert found["slow", "Pong"] == -15
    assert found["slow", "normalised IQM"] == pytest.approx(0.2)
    assert found["slow", "optimality gap"] == pytest.approx((1.25 + 0.5 + 0.9 + 0.7) / 4)
    assert found["fast", "optimality gap"] == pytest.approx((0.25 + 0 + 0.5 + 0.1) / 4)
    shares = [found["fast", f"share of runs above {x}"] for x in (0, 0.25, 0.5, 0.75, 1)]
    assert shares == [1, 1, 0.75, 0.5, 0.25]
    assert found["fast", "P(better than slow)"] == 1


def test_a_lost_seed_beats_no_seed_that_is_below_the_poor_reference():
    lost = made_up({"Pong": [50, 50], "Maze": [50, 50]}, status="diverged")
    found = statistics(eqxrl.compare({"slow": SLOW, "lost": lost}, reference=REFERENCE))
    assert found["lost", "optimality gap"] == (1.25 + 1) / 2
    assert np.isnan(found["lost", "Pong"])


def test_any_metric_is_compared_in_either_direction(capsys):
    methods = {"slow": made_up([[1, 1]]), "fast": made_up([[3, 3]])}
    comparison = eqxrl.compare(methods, metric="Loss", better="lower", reference={"Toy": (1, 0)})
    assert comparison.scores == {"slow": {"Toy": [0.5, 0.5]}, "fast": {"Toy": [0.25, 0.25]}}
    assert statistics(comparison)["fast", "normalised IQM"] == 0.75
    assert statistics(comparison)["fast", "P(better than slow)"] == 1
    assert statistics(eqxrl.compare(methods, metric="loss"))["fast", "P(better than slow)"] == 0
    comparison.print()
    assert re.search(r"loss, last tenth\n.*\nslow +2 +2,000 +0.5", capsys.readouterr().out)


def test_bad_input_is_named():
    def without_loss(run):
        return dataclasses.replace(run, metrics=run.metrics | {"loss": np.full(POINTS, np.nan)})

    for methods, options, phrase in [
        ([], {}, "one run folder or more"),
        ([SLOW, SLOW], {}, "twice"),
        (3, {}, "takes run folders and Runs"),
        ({"a": SLOW, "b": SLOW[2:, :]}, {}, "no runs for b"),
        ([SLOW[0, 0], SLOW[0, :]], {}, "same run twice"),
        (SLOW, {"rename": {"Mace": "A"}}, "Did you mean 'Maze'"),
        (SLOW, {"rename": ["A"]}, "must be a dict"),
        (SLOW, {"rename": {"ppo": ""}}, "without a name"),
        ({"a": SLOW, "b": FAST}, {"rename": {"a": "b"}}, "two methods on Pong the name b"),
        (SLOW, {"score": "trainig"}, "Did you mean 'training'"),
        (SLOW, {"score": "eval_info/won"}, "Unknown score"),
        (SLOW, {"metric": "los"}, "Did you mean 'loss'"),
        (SLOW, {"metric": "eval_return"}, "without eval_points"),
        ({"a": SLOW, "b": changed(FAST, without_loss)}, {"metric": "loss"}, "b did not log it"),
        (SLOW, {"better": "up"}, "better=up"),
        (SLOW, {"reference": {"Pong": (0, 1)}}, "no reference scores for Maze"),
        (SLOW, {"reference": REFERENCE | {"Maze": (1, 0)}}, "use better=lower"),
        (SLOW, {"reference": REFERENCE | {"Maze": (1, 1)}}, "finite and different"),
        (SLOW, {"reference": REFERENCE | {"Maze": "12"}}, "Maze needs two numbers"),
    ]:
        with pytest.raises(eqxrl.InputError, match=phrase):
            eqxrl.compare(methods, **options)


def test_a_task_s_own_reference_comes_before_its_env_s():
    configs = [{"env": "suite/Toy", "env_params.size": size} for size in (1, 2)]
    reference = {"toy": (0, 10), "suite/Toy size=2": {"random": 0, "human": 20}}
    comparison = eqxrl.compare(made_up([[5], [5]], configs), reference=reference)
    assert statistics(comparison)["ppo", "normalised IQM"] == (0.5 + 0.25) / 2


@pytest.mark.parametrize("suffix", [".tex", ".md", ".csv", ".png", ".pdf", ".svg"])
def test_only_its_own_earlier_file_is_replaced(suffix, tmp_path):
    from matplotlib.figure import Figure

    path = (tmp_path / "new" / "a").with_suffix(suffix)
    eqxrl.compare(made_up([[1]])).save(path)
    first, comparison = path.read_bytes(), eqxrl.compare(made_up([[2]]))
    comparison.save(path)
    assert path.read_bytes() != first
    if suffix in (".tex", ".md"):
        path.write_bytes(first.replace(b"Toy", b"Our toy"))
    elif suffix == ".csv":
        path.write_text("env,poor,good\n")
    else:
        Figure(figsize=(4.8, 3.32)).savefig(path, dpi=100)
    foreign = path.read_bytes()
    with pytest.raises(eqxrl.InputError, match=f"a{suffix} was not written by"):
        comparison.save(path)
    assert path.read_bytes() == foreign


@pytest.mark.parametrize("padded", [False, True])
def test_an_unfinished_seed_is_marked_and_has_no_score(padded, capsys, tmp_path):
    def stop(run):
        return stopped(run, 19 * run.seed, padded=padded) if run.config or run.seed else None

    going = changed(made_up({"Pong": [10, 900], "Maze": [900, 900]}), stop)
    assert np.isnan([run.last_tenth() for run in list(going)[1:]]).all()
    comparison = eqxrl.compare({"slow": SLOW, "going": going}, reference=REFERENCE)
    found = statistics(comparison)
    assert (found["going", "Pong"], found["going", "P(better than slow)"]) == (10, 1)
    assert np.isnan(found["going", "Maze"])
    assert ("going", "optimality gap") not in found

    comparison.print()
    out = capsys.readouterr().out
    assert re.search(r"going +2 \(2 unfinished\) +1,900 so far +- +-", out)
    assert "until a seed has ended on each: going." in out
    comparison.save(tmp_path / "a.md")
    table = (tmp_path / "a.md").read_text()
    assert "| Pong | -15.00 ± 21.21 | **10.00** (1 unfinished) |" in table
    assert "| Maze | **20.00** ± 14.14 | (2 unfinished) |" in table
    assert "| 1.00 (on 1 env, 1 unfinished) |" in table


def test_a_config_with_an_unfinished_seed_has_no_rank(capsys):
    runs = made_up([[9] * 4, [8] * 4, [1] * 4, [2] * 4], [{"lr": x} for x in (1, 2, 3, 4)])
    runs = changed(runs, lambda run: stopped(run, 0) if run.config < 2 and not run.seed else None)
    assert rank(runs) == [[3, 2, 0, 1]]
    print_results("ppo", runs)
    assert re.findall(r"lr=(\d) +4 \(1 unfinished", capsys.readouterr().out) == ["1", "2"]


def test_a_diverged_seed_gives_no_scale_to_an_env_on_which_the_rest_failed_alike():
    def diverge(run):
        return dataclasses.replace(run, status="diverged") if run.config == run.seed == 0 else None

    poor = changed(made_up({"Car": [-200, -200], "Maze": [0, 0]}), diverge)
    good = made_up({"Car": [-200, -200], "Maze": [4, 4]})
    found = statistics(eqxrl.compare({"poor": poor, "good": good}))
    assert (found["poor", IQM], found["good", IQM]) == (0, 1)


def test_seeds_from_before_a_setting_existed_join_later_ones_that_behave_alike():
    def later(**settings):
        def change(run):
            return dataclasses.replace(run, seed=1, settings=run.settings | settings)

        return changed(made_up([[2]]), change)

    def scores(runs):
        return eqxrl.compare({"ppo": [made_up([[1]]), runs]}).scores

    assert scores(later(reward_scale=1.0, actor_obs=None)) == {"ppo": {"Toy": [1, 2]}}
    assert len(scores(later(reward_scale=2.0))) == len(scores(later(actor_obs=["state"]))) == 2


def test_compare_gives_each_env_their_aggregate_and_the_chance_of_improvement(command, tmp_path):
    for name, lr in {"slow": 1e-9, "fast": 0.01}.items():
        sweep = {"lr": [lr], "env_params.prize": [1, 100]}
        eqxrl.run(AGENT, seeds=5, sweep=sweep, out=tmp_path / name, block_width=1)
    folders = f"{tmp_path / 'slow'} {tmp_path / 'fast'}"
    status, out, _ = command(f"compare {folders} score=training out={tmp_path / 'a.pdf'}")
    assert status == 0
    assert re.findall(r"^Match prize=(\S+)", out, re.MULTILINE) == ["1.0", "100.0"]
    aggregate, chance = out.split("over 2 envs")[1].split("against slow")
    assert re.search(r"^fast +0\.9\d \[0\.\d\d, [01]\.\d\d\]", aggregate, re.MULTILINE)
    assert re.search(r"^fast +2 +(0\.[89]\d|1\.00) \[0\.[5-9]", chance, re.MULTILINE)
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")

    (reference := tmp_path / "known.csv").write_text("env;poor;good\n<Match>;0;2\n")
    words = f"{folders} metric=episode_length reference={reference}"
    assert command(f"compare {words} out={tmp_path / 'a.md'}")[0] == 0
    assert "| optimality gap | 0.50 [0.50, 0.50] |" in (tmp_path / "a.md").read_text()
    status, _, err = command(f"compare {words} out={reference}")
    assert (status, "known.csv was not written by" in err) == (2, True)
    for words, phrase in [("", "needs one"), (f"{folders} out=a.txt", ".png"), ("no", "not a run")]:
        status, _, err = command(f"compare {words}")
        assert (status, phrase in err) == (2, True)


def test_some_runs_of_a_sweep_are_compared_under_any_name():
    configs = [{"env": env, "lr": lr} for env in ("Pong", "Maze") for lr in (1, 2)]
    runs = made_up([[1, 2], [3, 4], [5, 6], [7, 8]], configs)

    def scores(methods, **options):
        return eqxrl.compare(methods, **options).scores

    assert scores(runs[1, :]) == {"ppo lr=2": {"Pong": [3, 4]}}
    assert scores([runs[1, :], runs[0, 1]]) == {
        "ppo lr=2": {"Pong": [3, 4]},
        "ppo lr=1": {"Pong": [2]},
    }
    assert scores(runs[:2, 0]) == {"ppo lr=1": {"Pong": [1]}, "ppo lr=2": {"Pong": [3]}}
    tuned = {"tuned": runs[1:3, :], "slow": (x for x in runs if x.settings["lr"] == 1)}
    assert scores(tuned) == {
        "tuned": {"Pong": [3, 4], "Maze": [5, 6]},
        "slow": {"Pong": [1, 2], "Maze": [5, 6]},
    }
    names = {"ppo": "PPO", "ppo lr=2": "ppo", "Maze": "Pong", "Pong": "Tennis"}
    assert scores(runs, rename=names, reference=REFERENCE) == {
        "PPO lr=1": {"Tennis": [1, 2], "Pong": [5, 6]},
        "ppo": {"Tennis": [3, 4], "Pong": [7, 8]},
    }


def test_a_renamed_winner_has_its_new_name_in_the_caption(tmp_path):
    runs = made_up([[1], [9]], [{"lr": 1}, {"lr": 2}])
    runs.winner = made_up([[4]], [{"lr": 2}])
    eqxrl.compare(runs, rename={"ppo winner": "Ours"}).save(tmp_path / "a.md")
    table = (tmp_path / "a.md").read_text()
    assert ("The winner of Ours is" in table, "ppo" in table) == (True, False)


def test_the_command_takes_some_configs_of_a_folder_and_renames(command, tmp_path):
    sweep = {"lr": [0.001, 0.01], "env_params.prize": [1, 100]}
    eqxrl.run(AGENT, sweep=sweep, out=tmp_path / "a", block_width=1)
    with contextlib.chdir(tmp_path):
        words = "a:lr=1e-2 slow=a:LR=1e-3:env_params.prize=1 rename=a:PPO rename=Match:Guess"
        assert command(f"compare {words} out=a.md")[0] == 0
        header, _, first, second, *_ = (tmp_path / "a.md").read_text().splitlines()
        assert header == "|  | PPO lr=1e-2 | slow |"
        assert re.fullmatch(r"\| Guess prize=1.0 \| \S+ \| \S+ \|", first)
        assert re.fullmatch(r"\| Guess prize=100.0 \| \S+ \|  \|", second)
        for words, phrase in [("a:lr=3", "They have 0.001, 0.01"), ("a rename=a", "OLD:NEW")]:
            status, _, err = command(f"compare {words}")
            assert (status, phrase in err) == (2, True)


def test_the_final_evaluation_s_info_is_a_score(capsys):
    def with_info(run):
        return dataclasses.replace(run, eval_info={"won": run.eval_return / 100})

    methods = {"slow": changed(SLOW, with_info), "fast": changed(FAST, with_info)}
    for option in ("score", "metric"):
        comparison = eqxrl.compare(methods, **{option: "eval_info/won"})
        assert comparison.scores["fast"] == {"Pong": [0.1, 0.5], "Maze": [0.5, 0.9]}
    comparison.print()
    assert re.search(r"greedy eval_info/won\n.*\nslow .* -0.150 ± 0.212", capsys.readouterr().out)
    print_results("ppo", methods["fast"])
    assert re.search(r"eval_info/won +0.300 ± 0.283 +0.700 ± 0.283", capsys.readouterr().out)
    with pytest.raises(eqxrl.InputError, match="old did not log it on Pong"):
        eqxrl.compare(methods | {"old": SLOW}, score="eval_info/won")


def test_the_final_return_is_a_score_beside_any_curve():
    for metric in (None, "loss"):
        comparison = eqxrl.compare({"fast": FAST}, score="eval_return", metric=metric)
        assert comparison.scores == eqxrl.compare({"fast": FAST}).scores
        assert comparison._findings.measure.metric == (metric or "episode_return")


def searched():
    configs = [{"env": env, "lr": lr} for env in ("Pong", "Maze") for lr in (1, 2, 3)]
    runs = made_up([[score] for score in range(6)], configs)
    runs.winner = made_up([[1.5], [4.5]], configs[2::3], seed=1, eval_info={"won": 0.25})
    return runs


def test_a_search_s_winner_has_its_info_printed(capsys):
    print_results("ppo", searched())
    assert re.search(r"fresh seeds.*eval_info/won +0.25 +0.25", capsys.readouterr().out, re.DOTALL)


@pytest.mark.slow
def test_one_env_of_a_search_is_represented_by_its_winner(command, tmp_path):
    sweep = {"env_params.prize": [1, 2], "lr": [1e-3, 1e-2]}
    eqxrl.run(AGENT, sweep=sweep, winner_seeds=1, block_width=1, out=tmp_path / "a")
    with contextlib.chdir(tmp_path):
        of_env = command("compare ours=a:env_params.prize=2 out=a.md")[1]
        of_trial = command("compare ours=a:lr=1e-2 out=a.md")[1]
    assert "The winner of ours is one of 2 configs" in of_env
    assert "winner" not in of_trial


def test_sampled_evaluations_are_never_called_greedy_or_pooled_with_those(capsys, tmp_path):
    def texts(methods):
        comparison = eqxrl.compare(methods)
        comparison.print()
        for name in ("a.md", "a.csv"):
            comparison.save(tmp_path / name)
        return [capsys.readouterr().out, *((tmp_path / x).read_text() for x in ("a.md", "a.csv"))]

    greedy, sampled = made_up([[1]]), made_up([[2]], eval_greedy=False, seed=1)
    print_results("ppo", sampled)
    assert all("sampled return" in text and "greedy" not in text for text in texts(sampled))
    printed, table, rows = texts({"a": greedy, "b": sampled})
    assert all("sampled their actions for b on Toy" in text for text in (printed, table))
    assert "| 1 | **2** (sampled) |" in table
    assert re.search('"a",.*IQM of greedy return.*\n"b",.*IQM of sampled return', rows)
    with pytest.raises(eqxrl.InputError, match="differ in eval_greedy"):
        eqxrl.compare({"a": [greedy, sampled]})
    with pytest.raises(eqxrl.InputError, match="eval_greedy=false"):
        eqxrl.compare(sampled, score="greedy")


def test_compare_joins_folders_under_a_name_and_says_what_it_leaves_out(command, tmp_path):
    for name, lr, prize in [("a", 1e-9, 1), ("b", 1e-9, 9), ("c", 0.01, 1), ("d", 0.01, 9)]:
        agent = dataclasses.replace(AGENT, lr=lr, env=Match(prize=prize))
        eqxrl.run(agent, out=tmp_path / name, block_width=1)
    with contextlib.chdir(tmp_path):
        apart, joined = command("compare a b c d")[1], command("compare slow=a,b fast=c,d")[1]
    assert "needs every env: a, c, b, d." in apart
    assert re.findall(r"^against (\w+).*\n.*\n(\w+)", apart, re.MULTILINE) == [
        ("a", "c"),
        ("b", "d"),
    ]
    assert re.search(r"^fast +2 ", joined.partition("against slow")[2], re.MULTILINE)


def test_compare_joins_batches_of_seeds_but_counts_none_twice(command, tmp_path):
    for name, seeds in {"a": [0, 1], "b": [2], "c": [1]}.items():
        eqxrl.run(AGENT, seeds=seeds, out=tmp_path / name, block_width=1)
    with contextlib.chdir(tmp_path):
        assert re.search(r"^all +3 ", command("compare all=a,b")[1], re.MULTILINE)
        assert "seed 1 in two folders" in command("compare all=a,c")[2]


def test_evaluate_gives_each_seed_episodes_of_its_own(command, tmp_path):
    agent = eqxrl.PPO("Pendulum-v1", total_timesteps=512, hidden_sizes=())
    eqxrl.run(agent, seeds=2, out=tmp_path, eval_episodes=0)
    first, second = tmp_path.glob("policies/*")
    second.write_bytes(first.read_bytes())
    means = re.findall(r"Pendulum-v1 +4 +(\S+)", command(f"evaluate {tmp_path} episodes=4")[1])
    assert len(set(means)) == 2
