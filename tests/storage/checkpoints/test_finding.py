import pytest

from talweg.errors import InputError
from talweg.storage.checkpoints import find_checkpoints
from talweg.storage.checkpoints.finding import check_single_series, select_series


def create_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return [directory / name for name in names]


@pytest.mark.parametrize(
    ("run", "others"),
    [
        (
            ["step-9.pt", "step-10.pt"],
            ["best.pt", "mean-5.pt", "optimizer-9.pt", "optimizer-10.pt"],
        ),
        (["epoch=9-step=90.ckpt", "epoch=10-step=100.ckpt"], ["last.ckpt"]),
        (["loss=0.9-epoch=2.ckpt", "loss=0.3-epoch=11.ckpt"], []),
        (["acc91-step5.pth", "acc88-step20.pth"], []),
        (["step900-epoch1.pth.tar", "step100-epoch2.pth.tar"], ["._step100-epoch2.pth.tar"]),
        (["checkpoints/2.safetensors", "checkpoints/10.safetensors"], ["final.pt"]),
        (["gpt2.900.pt", "gpt2.1000.pt"], []),
        (["acc93_e9.pt", "acc80_e10.pt", "acc80_e11.pt"], []),
        (["weights.9-0.35.pt", "weights.10-0.35.pt", "weights.11-0.2.pt"], []),
        (["custom0.9-step2.pt", "custom0.4-step3.pt"], []),
        (["reward=-3.5-step=1.pt", "reward=2-step=2.pt", "reward=1e-05-step=3.pt"], []),
        (["step-900.pt", "step-1k.pt", "step-1.5k.pt"], []),
        (["900steps-x7.pt", "1000steps-x3.pt"], []),
        (["step9-f3a9c21.pt", "step10-0bb41de.pt"], []),
        (["2024-01-31_2359-step9.pt", "2024-02-01_0001-step10.pt"], []),
        (["model-20241231-235959.pt", "model-20250101-000001.pt"], []),
        (["step-1.pt", "step-2-best.pt", "step-3.pt", "step-4-final.pt"], ["best-step-3.pt"]),
        (["ep1-ba9000-rank0.pt", "ep1-ba10000-rank0.pt"], []),
        (["steps_9000000.pt", "steps_20000000.pt", "steps_30000000.pt"], []),
        (["epoch=1.ckpt", "epoch=2.ckpt"], ["last.ckpt", "last-v1.ckpt", "last-v2.ckpt"]),
        (["model_1_900.pt", "model_2_1800.pt"], []),
        (["seed9.pt", "seed10.pt"], []),
    ],
)
def test_a_run_directory_gives_its_checkpoints_in_step_order(tmp_path, run, others):
    create_files(tmp_path, others)
    expected = create_files(tmp_path, run)
    assert find_checkpoints(tmp_path) == expected


def test_a_trainer_directory_gives_its_checkpoints_and_not_the_final_copy(tmp_path):
    shards = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    files = [*shards, "model.safetensors.index.json"]
    create_files(
        tmp_path, [f"{d}/{f}" for d in (".", "checkpoint-500", "checkpoint-1000") for f in files]
    )
    expected = [tmp_path / "checkpoint-500", tmp_path / "checkpoint-1000"]
    assert find_checkpoints(tmp_path) == find_checkpoints(expected[::-1]) == expected


def test_names_of_no_one_pattern_keep_the_order_given(tmp_path):
    paths = create_files(tmp_path, ["warm-20.pt", "final-3.pt"])
    assert find_checkpoints(paths) == paths


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["notes.txt"], "no checkpoints"),
        (["a.pt", "b.pt"], "no clear order"),
        (["loss=0.3.pt", "loss=0.4.pt"], "do not tell the order"),
        (["ema-1.pt", "ema-2.pt", "net-1.pt", "net-2.pt"], "several series"),
        (["lr1e-3-1.pt", "lr1e-3-2.pt", "lr1e-4-3.pt", "lr1e-4-4.pt"], "several series"),
        (["seed1-it1.pt", "seed1-it2.pt", "seed2-it3.pt", "seed2-it4.pt"], "several series"),
        (["t0.1-it1.pt", "t0.1-it2.pt", "t0.2-it3.pt", "t0.2-it4.pt"], "several series"),
        (["vgg11-ep1.pt", "vgg11-ep2.pt", "vgg16-ep3.pt", "vgg16-ep4.pt"], "several series"),
        (["lr1e-3-it1.pt", "lr1e-3-it2.pt", "lr1e-4-it3.pt"], "several series"),
        (["x91-it1.pt", "x91-it2.pt", "x92-it3.pt"], "do not tell the order"),
        (["a93_1.pt", "a80_2.pt"], "do not tell the order"),
    ],
)
def test_an_unclear_directory_is_refused(tmp_path, names, message):
    create_files(tmp_path, names)
    with pytest.raises(InputError, match=message):
        find_checkpoints(tmp_path)


@pytest.mark.parametrize(
    "parts",
    [
        ["generator.pt", "critic.pt"],
        ["model.safetensors", "model_1.safetensors", "model_2.safetensors", "random_states_0.pkl"],
        ["modules.json", "2_Dense/model.safetensors", "3_Dense/model.safetensors"],
    ],
)
def test_the_parts_of_one_checkpoint_are_not_a_series(tmp_path, parts):
    create_files(tmp_path, [f"step-{step}/{part}" for step in (9, 10) for part in parts])
    expected = [tmp_path / "step-9", tmp_path / "step-10"]
    assert find_checkpoints(tmp_path) == find_checkpoints(expected[::-1]) == expected


def test_the_series_of_a_glob_excludes_names_without_a_step(tmp_path):
    paths = create_files(tmp_path, ["best.pt", "step-10.pt", "step-9.pt", "zlast.pt"])
    assert select_series(paths) == [2, 1]
    assert find_checkpoints(paths) == [paths[0], paths[2], paths[1], paths[3]]


def test_a_resumed_lightning_run_is_one_series(tmp_path):
    names = [f"version_{epoch // 10}/epoch={epoch}.ckpt" for epoch in (10, 11, 8, 9)]
    assert select_series(create_files(tmp_path, names)) == [2, 3, 0, 1]


def test_a_glob_of_two_series_or_of_scores_has_no_newest(tmp_path):
    paths = create_files(tmp_path, [f"lr{lr}-step{i}.pt" for lr in (0.1, 0.2) for i in (1, 2)])
    for function in select_series, check_single_series:
        with pytest.raises(InputError, match="several series"):
            function(paths)
    paths = create_files(tmp_path, ["loss=0.3.pt", "loss=0.4.pt"])
    with pytest.raises(InputError, match="do not tell the order"):
        select_series(paths)
    assert select_series(paths[::-1]) == [0, 1]
