from itertools import product

import numpy as np

from tests.support.programs import BACKENDS, HEAT, HOST, ProgramTest, finish, wait_until

TOUR = (HOST, "tour", "gloo", "x")


class JobTest(ProgramTest):
    def test_bad_settings_are_named(self):
        for name, value in [("SHARDTENSOR_TIMEOUT", "soon"), ("GLOO_SOCKET_IFNAME", "absent0")]:
            self.refuse(HEAT, "--size=4", ranks=2, env={name: value}, saying=[name, value])
            for result in self.launch_without_mpi(HEAT, "--size=4", ranks=2, env={name: value}):
                self.check_refusal(result, [name, value])
        self.refuse(HEAT, "--interface=absent0", ranks=2, saying=["network_interface", "lo (127."])

    def test_a_lone_rank_may_name_an_interface(self):
        self.succeed(HEAT, "--size=4", "--interface=lo")
        self.refuse(HEAT, "--size=4", "--interface=absent0", saying=["absent0"])

    def test_the_first_interface_of_a_list_that_exists_is_taken(self):
        self.succeed(*TOUR, ranks=2, env={"GLOO_SOCKET_IFNAME": "absent0,lo"})

    def test_a_job_that_recovered_from_a_mismatch_ends_cleanly(self):
        for backend, same_host, start, then in product(
            BACKENDS, "01", ("init", "hosted"), ("goes-on", "ends")
        ):
            with self.subTest(backend=backend, same_host=same_host, start=start, then=then):
                # MPICH then uses its network within a host too, where unmatched sends show.
                env = {"SHARDTENSOR_SAME_HOST": same_host, "MPIR_CVAR_NOLOCAL": "1"}
                result = self.launch(HOST, "recover", backend, start, then, ranks=3, env=env)
                self.assertEqual((result.returncode, result.stdout + result.stderr), (0, ""))


class DefaultBackendTest(ProgramTest):
    def check_choice(self, expected, *words, ranks=2, env=None):
        output = self.succeed(*words, ranks=ranks, env=env)
        self.assertEqual(output.split(), [expected] * max(ranks, 1))

    def test_a_job_that_mpi_started_uses_mpi(self):
        for ranks in (1, 3):
            self.check_choice("mpi", HOST, "choose", "auto", ranks=ranks)
        self.check_choice("mpi", HOST, "choose", "auto", env={"GLOO_SOCKET_IFNAME": ""})

    def test_other_jobs_use_gloo(self):
        self.check_choice("gloo", HOST, "choose", "auto", ranks=0)
        for result in self.launch_without_mpi(HOST, "choose", "auto", ranks=2):
            self.assertEqual(self.check_success(result), "gloo\n")

    def test_a_named_backend_decides(self):
        self.check_choice("gloo", HOST, "choose", "gloo")
        self.check_choice("mpi", HOST, "choose", "mpi", "lo", env={"GLOO_SOCKET_IFNAME": "lo"})

    def test_one_rank_that_names_gloo_or_its_interface_decides_for_all(self):
        for on_last_rank in (
            'GLOO_SOCKET_IFNAME=lo exec "$0" choose auto',
            'exec "$0" choose auto lo',
            'exec "$0" choose gloo',
        ):
            with self.subTest(on_last_rank):
                script = (
                    f'if [ "${{OMPI_COMM_WORLD_RANK-$PMI_RANK}}" = 2 ]; then {on_last_rank}; fi;'
                    'exec "$0" choose auto'
                )
                self.check_choice("gloo", "sh", "-c", script, HOST, ranks=3)

    def test_an_nccl_mesh_opens_no_gloo_sockets_in_a_job_that_mpi_started(self):
        env = {"GLOO_SOCKET_IFNAME": "absent0", "CUDA_VISIBLE_DEVICES": ""}
        errors = self.refuse(HOST, "choose", "nccl", ranks=2, env=env, saying=["DeviceMesh"])
        self.assertNotIn("absent0", errors)
        self.assertRegex(errors, "(?i)cuda")


class DirectoryTest(ProgramTest):
    def check_job(self, started):
        for rank, process in enumerate(started):
            self.assertRegex(self.check_success(finish(process)), f"^rank {rank} sent [1-9]")

    def test_heat_gives_the_same_bits_and_leaves_no_files(self):
        self.succeed(HEAT, "--size=21", "--steps=9", "--output=alone.npy")
        for result in self.launch_without_mpi(HEAT, "--size=21", "--steps=9", ranks=4):
            self.check_success(result)
        fields = [np.load(self.folder / name) for name in ("alone.npy", "heat.npy")]
        np.testing.assert_array_equal(*fields)
        self.assertEqual(list((self.folder / "meeting").iterdir()), [])

    def test_what_a_killed_job_left_does_not_mislead_the_next(self):
        directory = self.folder / "meeting"
        killed = [self.start_rank(rank, 3, *TOUR) for rank in (0, 2)]
        wait_until(lambda: any(directory.glob("*/rank-2")))
        for process in killed:
            process.kill()
            finish(process)
        # These ranks find the old job's folder first.
        early = [self.start_rank(rank, 3, *TOUR) for rank in (1, 2)]
        wait_until(lambda: any(directory.glob("*/rank-1")))
        self.check_job([self.start_rank(0, 3, *TOUR), *early])
        self.assertEqual(list(directory.iterdir()), [])

    def test_slurm_gives_the_ranks(self):
        slurm = {"SHARDTENSOR_RENDEZVOUS": "a b%s", "SLURM_STEP_NUM_TASKS": "2", "PMI_RANK": "0"}
        self.check_job(
            [self.start(*TOUR, env={**slurm, "SLURM_PROCID": str(rank)}) for rank in range(2)]
        )

    def test_a_rank_that_never_starts_is_named(self):
        for absent in (0, 2):
            env = {"SHARDTENSOR_TIMEOUT": "2", "SHARDTENSOR_RENDEZVOUS": f"without-{absent}"}
            started = [self.start_rank(r, 3, *TOUR, env=env) for r in range(3) if r != absent]
            for process in started:
                self.check_refusal(finish(process), [f"waiting for rank {absent} in"])

    def test_ranks_that_differ_on_the_size_are_told(self):
        for process in [self.start_rank(0, 2, *TOUR), self.start_rank(1, 3, *TOUR)]:
            self.check_refusal(finish(process), ["one of 2", "one of 3", "WORLD_SIZE"])

    def test_bad_variables_are_named(self):
        (self.folder / "file").touch()
        for env, saying in [
            ({"SHARDTENSOR_RENDEZVOUS": ""}, "SHARDTENSOR_RENDEZVOUS is not"),
            ({"SHARDTENSOR_RENDEZVOUS": "file"}, 'cannot write in "file"'),
            ({"RANK": "first"}, 'RANK is "first"'),
            ({"RANK": "2"}, "no rank 2 in a job of 2"),
            ({"WORLD_SIZE": ""}, "WORLD_SIZE"),
        ]:
            self.check_refusal(finish(self.start_rank(0, 2, *TOUR, env=env)), [saying])

    def test_the_mpi_backend_is_refused_on_every_rank(self):
        for result in self.launch_without_mpi(HEAT, "--backend=mpi", ranks=2):
            self.check_refusal(result, ["mpirun", "kGloo"])
