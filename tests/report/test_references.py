"""Files of reference scores, as people save them."""

import pytest

import eqxrl
from eqxrl.report.references import read_references
from tests.made_up_runs import made_up

SAVED = {
    "plain.csv": b"env,poor,good\nPong,-20.5,1500\nMs. Maze,0,1e-3\n",
    "german.csv": "\ufeffGame;Random;Human\r\nPong;-20,5;1500\r\nMs. Maze;0;0,001\r\n;;".encode(),
    "quoted.csv": b'"task","min","max"\n"Pong","-20,5","1500"\n"Ms. Maze","0","0,001"',
    "unicode.txt": "Scores\n\nGOOD\tPoor\tEnv\n1500\t−20.5\tpong\n.001\t0\tMs. Maze".encode(
        "utf-16"
    ),
    "noted.csv": "env;poor;good;by\nPong;-20,5;1500;Jürgen.\nMs. Maze;0;0,001;\n".encode("cp1252"),
    "pairs.yaml": b"\xef\xbb\xbfPong: [-20.5, 1500]\nMs. Maze:\n\trandom: 0\n\thuman: 1e-3\n",
    "pairs.json": '{"Pong": [-20.5, 1500], // note\n"Ms. Maze": {"min": 0, "max": 1e-3},}'.encode(
        "utf-16"
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_reference_file_as_people_save_it(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read_references(tmp_path / name).scores == {"pong": (-20.5, 1500), "ms. maze": (0, 1e-3)}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("absent.csv", None, "No such file"),
        ("empty.csv", b"", "columns env, poor and good"),
        ("metrics.csv", b"config,seed,step\n0,0,1\n", "columns env, poor and good"),
        ("book.xlsx", b"PK\x03\x04\x14\0\x06\0\x08\0", "not text"),
        ("cut.csv", b"env,poor,good\nMaze,0,1\nPong,-2", "line 3 has 2 fields"),
        ("commas.csv", b"env,poor,good\nPong,-20,5,14,6", "line 2 has 5 fields"),
        ("word.csv", b"env,poor,good\nPong,n/a,1", "line 2 has 'n/a'"),
        ("blank.csv", b"env,poor,good\nPong,,1\nMaze,0,1", "Pong needs two scores"),
        ("twice.csv", b"env,poor,good\nPong,0,1\npong,0,2", "lists pong twice"),
        ("thousands.csv", b'env,poor,good\nPong,0,"7,128"', "thousands separator"),
        ("points.csv", b"env;poor;good\nPong;0;7.128", "thousands separator"),
        ("mixed.csv", b'env,poor,good\nPong,0.5,"7,128"', "not a plain number"),
        ("twice.yaml", b"Pong: [0, 1]\nPong: [0, 2]", "lists Pong twice"),
        ("commas.yaml", b"Pong: [-20,5, 14,6]", "Pong needs two numbers"),
        ("config.yaml", b"agent: ppo\nlr: 0.1", "agent needs two numbers"),
        ("cut.yaml", b"Pong: [0, ", "line 1"),
        ("list.json", b"[1, 2]", "must map each env"),
        ("cut.json", b'{"Pong": [0, ', "line 1"),
    ],
)
def test_a_damaged_or_foreign_reference_is_named(name, content, cause, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(eqxrl.InputError, match=f"{name}.*{cause}"):
        eqxrl.compare(made_up({"Pong": [-30, 0], "Maze": [10, 30]}), reference=tmp_path / name)
