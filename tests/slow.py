"""The tests that `pytest` leaves to `pytest -m slow`, as patterns of their names.

The rest must take under ten minutes on two cores. Each agent keeps a quick learning run among them,
and each part of the library its own checks. `.ci/run` runs both sets.
"""

import re

_LONG_RUNS = [
    r"populations.*(beats_the_same_population|spans_devices|\[768\]|\[3072\])",
    r"lock_step.*(quick_suite|Breakout|ppo-continuous)",
    r"memory.*learned_and_carried.*(s5|lstm|mingru)",
    r"own_agent.*whole_command_line",
    r"extending_runs.*(a_search_is_extended|seed_by_seed|unbroken_run\[dqn)",
    r"failures.*(tries_it_again|tried_again)",
    r"python_training.*(a_population_and_an_extension|sweep_in_threads)",
    r"recipes.*through_a_resume",
    r"any_module.*(resumed_over_seeds|keep_their_own_statistics)",
    r"layouts.*may_be_reordered",
    r"scores.*a_miss_is_shown",
    r"benchmark.*(a_row_for_each_mode|is_rehearsed|against_the_gru|without_a_trick)",
    r"pqn.*every_option.*mingru",
    r"memory.*memory_chain.pqn",
    r"randomize.*(a_run_|the_critic_is_shown|other_agents)",
    r"locomotion.*",
    r"films.*(each_suite|system_library)",
    r"robots.*(the_page|race)",
    r"export_checks.*(the_page_s_commands|an_own_agent_s_script)",
    r"notebooks.*\[",
    r"manual.*(python_examples|commands)_run\[(?!README)",
]
# Each starts several processes, which spend most of their time on imports.
_MANY_PROCESSES = [
    r"resume.*(kills_and_signals|two_processes|four_devices)",
    r"lost_process.*",
    r"export_checks.*leaves_the_process",
    r"failures.*wandb_learns",
    r"extending_runs.*a_kill_during",
    r"command_line.*(compilation_cache_serves|gets_a_bar|progress_goes_to)",
    r"project.*the_wheel_holds",
    r"manual.*the_manual_builds",
]
# A check that the quick set makes on PPO or DQN, or on gymnax, made again on others.
_REPEATS = [
    r"suite(s|_details).*(brax/|playground/|craftax/|every_jumanji_env|trains_on_snake)",
    r"contract.*::(?!test_learns_from|test_a_saved|test_reports).*\[(recurrent_ppo|pqn|sac|td3)",
    r"contract_further.*",
    r"(x64|entries|invalid_steps|any_module|loops).*\[(recurrent_ppo|pqn|sac|td3)",
    r"gradients.*\[(?!dqn)",
    r"fixtures.*is_extended",
    r"fixtures.*is_resumed\[format-(2|1/unfinished/(ppo-gru|pqn|sac|td3))",
    r"contract.*every_gymnax_env",
    r"wide_blocks.*wandb",
    r"value_agents.*distribution_of_returns.*\[(iqn|rainbow)",
    r"memory.*every_ratio.*\[(s5|lstm)",
    r"x64.*\[ppo",
    r"export.*an_agent_s_file.*\[(?!ppo\]|dqn\])",
    r"lock_step.*planted_fault.*\[(?!one_shuffle|half_of|at_most_one)",
    r"parity.*(other_adam_constants|wrong_lambda|cut_at_the_same_steps|a_diverged_seed)",
    r"soft_agents.*each_learns.*\[(droq|simba)",
]

PATTERNS = [re.compile(f"tests/test_{each}") for each in (*_LONG_RUNS, *_MANY_PROCESSES, *_REPEATS)]


def is_slow(node_id):
    return any(pattern.match(node_id) for pattern in PATTERNS)
