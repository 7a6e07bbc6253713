"""These jobs span four hosts, each a network namespace that is linked to two bridges."""

from pathlib import Path

import numpy as np

from tests.support.programs import COMMAND, HEAT, ProgramTest, finish, wait_until

HOSTS = 4
NETWORKS = ("office", "fabric")
# This command holds a namespace open until its input closes.
HOLD = ("sh", "-c", "echo ready; exec cat")


class HostsTest(ProgramTest):
    def setUp(self):
        super().setUp()
        self.switch = self.start("unshare", "--map-root-user", "--net", *HOLD)
        if not self.switch.stdout.readline() or self.try_ip("link add office type bridge"):
            self.skipTest("network namespaces are not allowed here")
        self.ip(
            self.switch, "link add fabric type bridge", "link set office up", "link set fabric up"
        )
        self.hosts = []
        for index in range(HOSTS):
            host = self.start(*self.inside(self.switch), "unshare", "--net", *HOLD)
            self.assertTrue(host.stdout.readline())
            self.hosts.append(host)
            self.ip(host, "link set lo up")
            for subnet, name in enumerate(NETWORKS):
                self.ip(
                    self.switch,
                    f"link add {name}{index} type veth peer name {name} netns {host.pid}",
                    f"link set {name}{index} master {name} up",
                )
                self.ip(
                    host,
                    f"address add 10.0.{subnet}.{index + 1}/24 dev {name}",
                    f"link set {name} up",
                )

    def inside(self, holder):
        return ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]

    def try_ip(self, command):
        return self.launch(*self.inside(self.switch), "/sbin/ip", *command.split()).returncode

    def ip(self, holder, *commands):
        for command in commands:
            self.succeed(*self.inside(holder), "/sbin/ip", *command.split())

    def bytes_received(self, host, network):
        lines = Path(f"/proc/{host.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.split()[0] == network + ":")

    def start_job(self, *words, env=None):
        return [
            self.start_rank(rank, HOSTS, *self.inside(host), *words, env=env)
            for rank, host in enumerate(self.hosts)
        ]

    def check_heat_on_fabric(self, *options, env):
        problem = ("--size=300", "--steps=20")
        self.succeed(HEAT, *problem, "--output=alone.npy")
        for process in self.start_job(HEAT, *problem, *options, env=env):
            self.check_success(finish(process))
        fields = [np.load(self.folder / name) for name in ("alone.npy", "heat.npy")]
        np.testing.assert_array_equal(*fields)
        quarter = 150 * 150 * 8
        for host in self.hosts:
            self.assertGreater(self.bytes_received(host, "fabric"), quarter)
            self.assertLess(self.bytes_received(host, "office"), quarter)

    def test_the_variable_chooses_the_interface(self):
        self.check_heat_on_fabric(env={"GLOO_SOCKET_IFNAME": "fabric"})

    def test_the_mesh_option_chooses_the_interface(self):
        self.check_heat_on_fabric("--interface=fabric", env={"GLOO_SOCKET_IFNAME": "office"})

    def test_doctor_finds_the_hosts_and_an_interface_by_itself(self):
        report = [self.check_success(finish(rank)) for rank in self.start_job(COMMAND, "doctor")][0]
        for text in ("4 ranks on 4 hosts", "fabric (10.0.1.4)", "rank 0 to 3 (another host)"):
            self.assertIn(text, report)

    def test_a_cut_link_is_an_error_on_every_rank(self):
        env = {"GLOO_SOCKET_IFNAME": "fabric", "SHARDTENSOR_TIMEOUT": "4"}
        started = self.start_job(HEAT, "--size=32", "--steps=2000000000", env=env)
        wait_until(
            lambda: (
                self.bytes_received(self.hosts[2], "fabric") > 1 << 20
                or any(process.poll() is not None for process in started)
            )
        )
        self.ip(self.switch, "link set fabric2 down")
        for process in started:
            self.check_refusal(finish(process), ["stencil", "timed out after 4 s", "rank 2"])
