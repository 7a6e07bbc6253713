"""These tests imitate launchers by setting the variables that the real ones set."""

import os
import shutil

from tests.support.programs import HOST, IS_SANITIZED, ProgramTest, finish

PLACE = (HOST, "place", "init")
ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "3", "SLURM_PROCID": "0"}


def step(task, count):
    numbers = {"SLURM_PROCID": str(task), "SLURM_STEP_NUM_TASKS": str(count)}
    return {**ALLOCATION, "SLURM_STEP_ID": "0", **numbers}


def hydra(task, count):
    return {"PMI_RANK": str(task), "PMI_SIZE": str(count), "MPI_LOCALNRANKS": str(count)}


def flux(task, count):
    return {"FLUX_TASK_RANK": str(task), "FLUX_JOB_SIZE": str(count)}


# Each function gives the variables of one task, from its number and the count of tasks.
WITH_A_COUNT = {
    "srun": step,
    "srun --mpi=cray_shasta": lambda task, count: {**step(task, count), "PALS_RANKID": str(task)},
    "srun in a shell of srun --mpi=pmi2": lambda task, count: {
        **step(task, count),
        "PMI_RANK": "0",
        "PMI_SIZE": "1",
    },
    "Hydra": hydra,
    "Hydra on one host of an allocation": lambda task, count: {**step(0, 1), **hydra(task, count)},
    "Flux without PMI": flux,
    "Flux within a step": lambda task, count: {**step(0, 1), **flux(task, count)},
}
WITHOUT_A_COUNT = {
    "Hydra with -pmi-port": lambda task: {"PMI_ID": str(task), "MPI_LOCALNRANKS": "3"},
    "Hydra with -pmi-port, a task per host": lambda task: {
        "PMI_ID": str(task),
        "MPI_LOCALNRANKS": "1",
    },
    "PALS": lambda task: {"PALS_RANKID": str(task), "PALS_LOCAL_SIZE": "3"},
    "PALS, a task per host": lambda task: {"PALS_RANKID": str(task), "PALS_LOCAL_SIZE": "1"},
}
HOW_TO_LAUNCH = ["mpirun", "srun --mpi=pmix", "SHARDTENSOR_RENDEZVOUS", "World::alone()"]
# With these, a process that starts MPI with no launcher needs no daemon and no network.
SINGLETON = {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_btl": "self"}
if IS_SANITIZED:
    SINGLETON["ASAN_OPTIONS"] = os.environ["ASAN_OPTIONS"] + ":detect_leaks=0"


class LauncherTest(ProgramTest):
    def check_alone(self, *words, env):
        self.assertEqual(self.succeed(*words, env=env), "rank 0 of 1\n")

    def is_mpich(self):
        return "MPI_LOCALNRANKS=" in self.succeed("env", ranks=1)

    def check_ranks(self, output, count):
        expected = [f"rank {rank} of {count}" for rank in range(count)]
        self.assertEqual(sorted(output.splitlines()), expected)

    def test_one_task_of_several_is_told_how_to_launch(self):
        for task in (0, 2):
            for name, variables in WITH_A_COUNT.items():
                with self.subTest(name, task=task):
                    saying = ["one of 3 tasks", *HOW_TO_LAUNCH]
                    self.refuse(*PLACE, env=variables(task, 3), saying=saying)
            for name, variables_of in WITHOUT_A_COUNT.items():
                with self.subTest(name, task=task):
                    self.refuse(*PLACE, env=variables_of(task), saying=HOW_TO_LAUNCH)

    def test_the_only_task_runs(self):
        for name, variables in WITH_A_COUNT.items():
            with self.subTest(name):
                self.check_alone(*PLACE, env={**SINGLETON, **variables(0, 1)})
        self.check_alone(*PLACE, env={**step(1, 2), **hydra(0, 1)})

    def test_tasks_connect_through_a_directory_by_the_innermost_launchers_numbers(self):
        directory = {"SHARDTENSOR_RENDEZVOUS": "shared"}
        for name, variables in WITH_A_COUNT.items():
            with self.subTest(name):
                tasks = [self.start(*PLACE, env={**directory, **variables(n, 3)}) for n in range(3)]
                self.check_ranks("".join(self.check_success(finish(task)) for task in tasks), 3)

    def test_a_launcher_that_gives_no_count_needs_world_size_for_a_directory(self):
        env = {"SHARDTENSOR_RENDEZVOUS": "shared", **step(0, 1), "PMI_ID": "1"}
        # MPICH tries to join this launcher first.
        saying = "with RANK and WORLD_SIZE" if self.is_mpich() else "RANK is not set"
        self.refuse(*PLACE, env=env, saying=[saying])

    def test_an_mpi_that_starts_each_task_alone_is_caught(self):
        env = {**SINGLETON, "PMI_RANK": "0", "PMI_SIZE": "3"}
        for start in ("init", "hosted", "world"):
            with self.subTest(start):
                saying = ["PMI_SIZE=3", *HOW_TO_LAUNCH]
                self.refuse(HOST, "place", start, env=env, saying=saying)
        self.check_alone(HOST, "place", "self", env=env)

    def test_ranks_that_one_task_of_mpirun_started_are_caught(self):
        env = {"RANK": "0", "WORLD_SIZE": "4"}
        self.refuse(*PLACE, ranks=1, env=env, saying=["SHARDTENSOR_RENDEZVOUS", "4 ranks"])

    def test_a_batch_script_runs_one_process(self):
        self.check_alone(*PLACE, env=ALLOCATION)

    def test_a_batch_script_that_a_step_submitted_runs_one_process(self):
        script = 'sh -c \'SLURM_TASK_PID=$$ exec "$@"\' sh "$@"; exit'
        daemon = ("bash", "-c", 'exec -a "slurmstepd: [$0]" bash -c "$1" bash "${@:2}"')
        self.check_alone(*daemon, "8.batch", script, *PLACE, env=step(0, 3))
        self.refuse(*daemon, "8.0", script, *PLACE, env=step(0, 3), saying=HOW_TO_LAUNCH)

    def test_a_command_typed_in_the_shell_of_a_step_runs_once(self):
        env = {**step(0, 3), "SLURM_PTY_PORT": "1"}
        typed = ("setsid", "-w", "bash", "-c", 'set -m; "$@"; exit', "bash")
        self.check_alone(*typed, *PLACE, env=env)
        self.refuse("setsid", "-w", *PLACE, env=env, saying=HOW_TO_LAUNCH)

    def test_mpirun_ignores_the_step_of_its_daemons(self):
        in_step = ("env", "SLURM_PROCID=1", "SLURM_STEP_NUM_TASKS=4")
        for count in (1, 2):
            for env in ({}, {"SHARDTENSOR_RENDEZVOUS": "shared"}):
                self.check_ranks(self.succeed(*in_step, *PLACE, ranks=count, env=env), count)

    def test_an_application_may_give_each_rank_a_world_of_its_own(self):
        self.assertEqual(self.succeed(HOST, "place", "split", ranks=2), "rank 0 of 1\n" * 2)
        self.check_ranks(self.succeed(HOST, "place", "hosted", ranks=2), 2)

    def test_a_malformed_count_is_named(self):
        self.refuse(*PLACE, env=step(0, "many"), saying=['SLURM_STEP_NUM_TASKS is "many"'])

    def test_a_real_hydra_needs_mpich_or_a_directory(self):
        if not (mpiexec := shutil.which("mpiexec.hydra")):
            self.skipTest("mpiexec.hydra is not on PATH")
        words = (mpiexec, "-launcher", "fork", "-hosts", "localhost", "-iface", "lo", "-n", 3)
        for options in ([], ["-pmi-port"]):
            result = self.launch(*words, *options, *PLACE)
            if self.is_mpich():
                self.check_ranks(self.check_success(result), 3)
                continue
            self.assertNotEqual(result.returncode, 0)
            self.assertNotIn("rank 0 of 1", result.stdout)
            self.assertIn("SHARDTENSOR_RENDEZVOUS", result.stderr)
        self.check_ranks(self.succeed(*words, *PLACE, env={"SHARDTENSOR_RENDEZVOUS": "shared"}), 3)
