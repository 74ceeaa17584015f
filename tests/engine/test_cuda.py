import pytest
import torch

from support import history, infer, read_rows, run, series_config, train, weights

HAS_GPU = torch.cuda.device_count() > 0
needs_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no CUDA GPU")


@pytest.mark.skipif(HAS_GPU, reason="there is a CUDA GPU")
def test_asking_for_a_gpu_that_is_not_there_is_refused(series):
    run("train", *series_config(series), "trainer.accelerator=cuda").refused("no CUDA GPU")


@needs_a_gpu
def test_resident_and_copied_batches_and_a_resume_give_the_same_bytes(series):
    config = [*series_config(series, batch_size=5), "model=fcn", "model.args.dropout=0.2"]
    resident = weights(train(*config, to="resident"))
    train(*config, "trainer.resident_gb=0", "trainer.epochs=1")
    run("train", "resume=run", "trainer.epochs=3").ok()
    assert weights("run") == resident


@needs_a_gpu
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_model_learns_in_mixed_precision_and_predicts_alike_on_the_cpu(series, precision):
    settings = [f"trainer.precision={precision}", "trainer.gradient_clip=5", "trainer.epochs=20"]
    trained = train(*series_config(series), *settings)
    assert history(trained)[-1]["val/loss"] < history(trained)[0]["val/loss"] / 2
    on_cpu, on_gpu = (
        [float(row["prediction"]) for row in read_rows(out / "predictions.csv")]
        for out in (infer(trained, f"trainer.accelerator={a}", to=a) for a in ("cpu", "cuda"))
    )
    assert on_cpu == pytest.approx(on_gpu, rel=1e-4)


@needs_a_gpu
def test_rocket_finds_its_features_on_the_gpu_and_predicts_as_on_the_cpu(series):
    found = []
    for device in ("cpu", "cuda"):
        config = [*series_config(series), "model=rocket", f"trainer.accelerator={device}"]
        rows = read_rows(infer(train(*config, to=device), to=f"{device}_out") / "predictions.csv")
        found.append([float(row["prediction"]) for row in rows])
    assert found[0] == pytest.approx(found[1], rel=1e-2, abs=1e-2)
