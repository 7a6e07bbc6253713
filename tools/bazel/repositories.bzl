"""External repositories, all made from what the system has installed."""

def _require(ctx, path):
    if not ctx.path(path).exists:
        fail("%s is missing; run tools/setup" % path)

def _system_rules_impl(ctx):
    _require(ctx, ctx.attr.path)
    for entry in ctx.path(ctx.attr.path).readdir():
        ctx.symlink(entry, entry.basename)

_system_rules = repository_rule(_system_rules_impl, attrs = {"path": attr.string()})

def _native_python_rules_impl(ctx):
    ctx.file("BUILD.bazel")
    ctx.file("python/BUILD.bazel")
    ctx.file("python/defs.bzl", "".join([
        "def {0}(**kwargs):\n    native.{0}(**kwargs)\n".format(name)
        for name in ["py_binary", "py_library", "py_test"]
    ]))

# Bazel's own test tools load rules_python, even for a C++ test.
_native_python_rules = repository_rule(_native_python_rules_impl)

def _ask_mpicc(ctx, question):
    result = ctx.execute(["mpicc", "--showme:" + question])
    if result.return_code != 0:
        fail("Open MPI's mpicc is missing; run tools/setup\n" + result.stderr)
    return [word for word in result.stdout.strip().split(" ") if word]

def _mpi_impl(ctx):
    # Bazel refuses include folders outside its execution root, so link the headers in.
    for folder in _ask_mpicc(ctx, "incdirs"):
        if ctx.path(folder + "/mpi.h").exists:
            for header in ["mpi.h", "mpi_portable_platform.h"]:
                ctx.symlink(folder + "/" + header, "include/" + header)
            break
    ctx.file("BUILD.bazel", """
cc_library(
    name = "mpi",
    hdrs = glob(["include/*.h"]),
    defines = ["OMPI_SKIP_MPICXX"],
    includes = ["include"],
    linkopts = %r,
    visibility = ["//visibility:public"],
)
""" % _ask_mpicc(ctx, "link"))

_mpi = repository_rule(_mpi_impl, configure = True)

def _catch2_impl(ctx):
    # Version 2 is one header; version 3 is a library.
    is_library = ctx.path("/usr/include/catch2/catch_all.hpp").exists
    ctx.file("BUILD.bazel", """
cc_library(name = "catch2", linkopts = %r, visibility = ["//visibility:public"])
""" % (["-lCatch2"] if is_library else []))

_catch2 = repository_rule(_catch2_impl, configure = True)

# buildifier: disable=unnamed-macro
def shardtensor_repositories():
    """Declares every repository that the build needs."""
    _system_rules(name = "rules_cc", path = "/usr/share/bazel/rules/cc")
    _system_rules(name = "bazel_skylib", path = "/usr/share/bazel/tools/skylib")
    _native_python_rules(name = "rules_python")
    _mpi(name = "mpi")
    _catch2(name = "catch2")
