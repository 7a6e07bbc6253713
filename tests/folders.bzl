"""The targets that test one source folder."""

load("//tools/bazel:rules.bzl", "batched", "program", "support_library")

def folder_tests(name, folder = None, deps = [], release_srcs = [], in_asan_slice = False):
    """Makes a test of the C++ cases in a folder, with ranks as threads.

    Args:
      name: The test's name.
      folder: The folder, relative to this package, if that is not just the name.
      deps: What its cases need beyond //tests/support.
      release_srcs: Files whose cases depend on the optimiser, and so get a release's flags.
      in_asan_slice: Whether CI runs the cases under the sanitizers too.

    Returns:
      The library of the cases.
    """
    folder = folder or name
    deps = deps + ["//tests/support"]
    if release_srcs:
        support_library(
            name = name + "_release_cases",
            testonly = True,
            srcs = release_srcs,
            deps = deps,
            alwayslink = True,
        )
    support_library(
        name = name + "_cases",
        testonly = True,
        srcs = batched(
            name = name + "_cases",
            size = 6,
            srcs = native.glob([folder + "/*_test.cc"], exclude = release_srcs),
        ) + native.glob([folder + "/*.h"], allow_empty = True),
        # Test bodies are long and run once.
        copts = ["-O1"],
        deps = deps + ([name + "_release_cases"] if release_srcs else []),
        alwayslink = True,
    )
    program(
        name = name + "_runner",
        testonly = True,
        deps = [name + "_cases", "//tests/support:main"],
    )
    native.sh_test(
        name = name,
        size = "large",
        srcs = ["//tests/support:launch.sh"],
        args = ["0", "$(rootpath %s_runner)" % name, "~[gpu]~[sweep]"],
        data = [name + "_runner"],
        tags = ["cpu:2"] + (["asan_slice"] if in_asan_slice else []),
    )
    return name + "_cases"
