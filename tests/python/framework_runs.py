"""Runs the job in any framework."""

from framework_job import Job, assert_trained_as_in_fp32
from hugging_face_runs import accelerator_for, with_accelerate, with_trainer
from lightning_runs import with_fabric, with_lightning

__all__ = ["RUNS", "Job", "accelerator_for", "assert_trained_as_in_fp32", "run"]

RUNS = {
    "trainer": with_trainer,
    "accelerate": with_accelerate,
    "lightning": with_lightning,
    "fabric": with_fabric,
}


def run(framework, folder, precision="bf16", **settings):
    folder.mkdir(exist_ok=True)
    job = Job(folder, precision, **settings)
    RUNS[framework](job)
    return job
