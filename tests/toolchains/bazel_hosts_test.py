"""Other Bazel workspaces depend on ours, with WORKSPACE and with bzlmod."""

import re
import shutil

from tests.toolchains.builds import ToolchainTest
from tests.tools.host.check import check_host

WORKSPACE = """
local_repository(name = "shardtensor", path = "../clone")
load("@shardtensor//tools/bazel:repositories.bzl", "shardtensor_repositories")
shardtensor_repositories()
"""
MODULE = """
bazel_dep(name = "shardtensor")
local_path_override(module_name = "shardtensor", path = "../clone")
"""
BUILD = """
cc_binary(
    name = "host",
    srcs = ["host.cc", "mesh/mesh.h"],
    copts = ["-std=c++20"],
    deps = ["@shardtensor"],
)
"""
# Nothing here is timed, and the compiler would take minutes.
QUICK = ["--per_file_copt=.*@-O0", "--repo_env=SHARDTENSOR_CUDA=OFF"]
OFFLINE = "--experimental_repository_disable_download"
# Bazel's own tools depend on these modules, which would come from its registry.
BAZEL_MODULES = """apple_support buildozer platforms protobuf rules_cc rules_java rules_license
rules_proto rules_python zlib""".split()
HOST_PLATFORM = 'use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")'
RULES_CC = "".join(
    f"def {name}(**kwargs):\n    native.{name}(**kwargs)\n"
    for name in ("cc_library", "cc_toolchain", "cc_toolchain_suite")
)


class BazelHostsTest(ToolchainTest):
    def build_host(self, file, text, *options):
        workspace = shutil.copytree(self.clone / "tests/tools/host", self.folder / "workspace")
        (workspace / file).write_text(text)
        (workspace / "BUILD").write_text(BUILD)
        self.bazel("build", OFFLINE, *QUICK, *options, "//:host", workspace=workspace)
        check_host(self, workspace / "bazel-bin/host")

    def test_a_host_builds_with_a_workspace_file(self):
        self.build_host("WORKSPACE", WORKSPACE, "--noenable_bzlmod")

    def test_a_host_builds_with_bzlmod(self):
        modules = self.folder / "modules"
        # Bazel carries a copy of the module platforms.
        (self.folder / "empty").mkdir()
        (self.folder / "empty/WORKSPACE").touch()
        report = self.bazel(
            "info", "--noenable_bzlmod", "install_base", workspace=self.folder / "empty"
        )
        base = re.search(r"(?m)^/.*$", report)[0]
        shutil.copytree(f"{base}/platforms", modules / "platforms")
        for name in BAZEL_MODULES:
            (modules / name).mkdir(exist_ok=True)
            (modules / name / "MODULE.bazel").write_text(f'module(name = "{name}")\n')
        with open(modules / "platforms/MODULE.bazel", "a") as platforms:
            platforms.write(HOST_PLATFORM)
        (modules / "rules_cc/cc").mkdir()
        (modules / "rules_cc/cc/BUILD").touch()
        (modules / "rules_cc/cc/defs.bzl").write_text(RULES_CC)
        overrides = [f"--override_module={name}={modules / name}" for name in BAZEL_MODULES]
        self.build_host("MODULE.bazel", MODULE, "--noenable_workspace", *overrides)
