import os
import pathlib
import time

import submitit


def fail():
    raise ValueError("as planned")


class Outlaster(submitit.helpers.Checkpointable):
    """Runs out of time once."""

    def __call__(self, requeued=False):
        while not requeued:
            time.sleep(0.1)
        return submitit.JobEnvironment().job_id

    def checkpoint(self, requeued=False):
        return submitit.helpers.DelayedSubmission(self, requeued=True)


class Counter(submitit.helpers.Checkpointable):
    """Counts until it is told to stop."""

    count = 0

    def __call__(self):
        while not os.path.exists("enough"):
            self.count += 1
            print("count", self.count, flush=True)
            time.sleep(0.1)
        return "counted"


def executor(**parameters):
    made = submitit.AutoExecutor(folder="logs/%j")
    assert made.cluster == "slurm"
    made.update_parameters(slurm_partition="learn", **parameters)
    return made


counter = executor(timeout_min=120).submit(Counter())
pathlib.Path("counter.id").write_text(counter.job_id)
outlaster = executor(timeout_min=10, slurm_signal_delay_s=592).submit(Outlaster())
function, failure = executor().submit(pow, 2, 10), executor().submit(fail)
array = executor(slurm_array_parallelism=2).map_array(pow, [1, 2, 3], [2, 2, 2])

print("function", function.result())
print("array", [job.result() for job in array])
print("exception", "ValueError: as planned" in str(failure.exception()))
print("timeout", outlaster.result() == outlaster.job_id, "this job is timed-out" in outlaster.stderr())
print("moved", counter.result())
while "RUNNING" in (states := [job.watcher.get_state(job.job_id, "force") for job in (array[2], failure, counter)]):
    time.sleep(0.1)
print("states", *states)
