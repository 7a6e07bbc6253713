"""Checks the order of the system calls on which saves and loads across NFS hosts depend."""

import re
import shutil

from tests.support.programs import IO, LAUNCH, ProgramTest

RANKS = 3
CALLS = "%file,ftruncate,pwrite64,fsync,flock"


class NfsTest(ProgramTest):
    def trace(self):
        """Gives each step's calls as pairs of a rank's process and a line, in their order."""
        if not shutil.which("strace") or self.launch("strace", "true").returncode:
            self.skipTest("strace cannot run here")
        (self.folder / "out").mkdir()
        strace = ["strace", "-f", "-y", "--seccomp-bpf", "-e", f"trace={CALLS}", "-o", "log"]
        self.succeed(*strace, LAUNCH, RANKS, IO, "save_and_read")
        steps, current = {}, {}
        for line in (self.folder / "log").read_text(errors="replace").splitlines():
            process, call = line.split(maxsplit=1)
            if mark := re.search(r'"step:(.*?)"', call):
                current[process] = mark[1]
            elif process in current:
                steps.setdefault(current[process], []).append((process, call))
        self.assertEqual(len(current), RANKS)
        return steps

    def find(self, calls, pattern):
        """Gives the position of each process's first call that matches."""
        found = {}
        for position, (process, call) in enumerate(calls):
            if re.search(pattern, call):
                found.setdefault(process, position)
        self.assertTrue(found, pattern)
        return found

    def test_a_npy_file_has_its_full_size_before_other_ranks_open_it(self):
        calls = self.trace()["save npy"]
        size = (self.folder / "out/x.npy").stat().st_size
        (sized,) = self.find(calls, rf"^ftruncate\(.*part/new>, {size}\b").values()
        (synced, *_) = sorted(self.find(calls, r"^fsync\(.*part/new>").values())
        opened = self.find(calls, r'^openat\(.*"new", O_WRONLY\|O_CLOEXEC')
        written = self.find(calls, r"^pwrite64\(.*part/new>")
        self.assertEqual(len(opened), RANKS)
        self.assertLess(sized, min(written.values()))
        self.assertLess(sized, synced)
        self.assertLess(synced, min(opened.values()))

    def test_each_writer_of_a_shared_file_syncs_it_once_before_it_is_published(self):
        steps = self.trace()
        for step, file, writers in [
            ("save packed", r"part/new/small_tensors\.safetensors>", 2),
            ("save safetensors", r"part/new>", RANKS),
        ]:
            calls = steps[step]
            (sized,) = self.find(calls, rf"^ftruncate\(.*{file}").values()
            (published,) = self.find(calls, r'^rename.*part/new", ').values()
            written = self.find(calls, rf"^pwrite64\(.*{file}")
            self.assertEqual(len(written), writers, step)
            self.assertLess(sized, min(written.values()), step)
            last_calls = {
                process: call.partition("(")[0]
                for process, call in calls[:published]
                if re.search(rf"^(pwrite64|fsync)\(.*{file}", call)
            }
            self.assertEqual(last_calls, dict.fromkeys(written, "fsync"), step)
            self.assertLessEqual(sum(call.startswith("fsync(") for _, call in calls), 8, step)

    def test_a_rank_opens_the_parent_before_it_opens_what_another_has_made(self):
        steps = self.trace()
        for step, pattern, ranks in [
            ("save checkpoint", r'^openat.*out/\.run\.part"', RANKS),
            ("read checkpoint", r'^\w*(open|stat).*out/run"', RANKS),
            ("save npy", r'^openat.*out/\.x\.npy\.part"', RANKS),
            ("load", r'^\w*(open|stat).*out/x\.npy"', RANKS),
            ("load_npy", r'^\w*(open|stat).*out/x\.npy"', RANKS),
            ("load safetensors", r'^\w*(open|stat).*out/x\.safetensors"', RANKS),
            ("exists", r'^\w*(open|stat).*out/run"', 1),
        ]:
            used = self.find(steps[step], pattern)
            refreshed = self.find(steps[step], r'^openat.*/out", O_RDONLY.*O_DIRECTORY')
            self.assertEqual(len(used), ranks, step)
            for process, position in used.items():
                self.assertLess(refreshed[process], position, step)
                if step.startswith("save"):
                    (made,) = self.find(steps[step], r"^mkdir\(.*\.part").values()
                    later = self.find(steps[step][made:], r'^openat.*/out", O_RDONLY.*O_DIRECTORY')
                    self.assertIn(process, later, step)

    def test_the_lock_is_on_a_file_that_is_open_for_writing(self):
        calls = self.trace()["save checkpoint"]
        (opened,) = self.find(calls, r'^openat\(.*\.run\.part>, "lock", O_RDWR').values()
        (locked,) = self.find(calls, r"^flock\(.*\.run\.part/lock>, LOCK_EX").values()
        (published,) = self.find(calls, r'^rename.*part/new", .*out/run"').values()
        (unlocked,) = self.find(calls, r'^unlink.*part/lock"').values()
        begun = min(self.find(calls, r'^mkdirat\(.*"new"').values())
        order = [opened, locked, begun, published, unlocked]
        self.assertEqual(order, sorted(order))
