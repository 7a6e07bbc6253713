"""The repository of the CUDA toolkit whose nvcc is on PATH."""

load(":system_libraries.bzl", "leave_out", "wanted")

_CUDA_BUILD = """
package(default_visibility = ["//visibility:public"])

cc_library(name = "headers", hdrs = glob(["include/**/*.h", "include/*.hpp", "include/nv/**"], allow_empty = True), includes = ["include"])

cc_library(name = "runtime", linkopts = ["-L{folder}", "-lcudart_static", "-ldl", "-lrt", "-pthread"])

# LD_LIBRARY_PATH overrides a run path of this kind.
cc_library(name = "run_path", linkopts = ["-Wl,--enable-new-dtags,-rpath,{folder}"])

cc_library(name = "nccl", linkopts = ["-L{folder}", "-lnccl"], deps = [":run_path"])
"""

def _find_toolkit(ctx):
    """Returns the toolkit's folder and its release, or None and the reason."""
    if wanted(ctx, "CUDA") == "OFF":
        return None, "it is set to OFF"
    if not ctx.which("nvcc"):
        return None, "there is no nvcc on PATH"

    # What is on PATH may be a script, so ask it where its toolkit is.
    settings = ctx.execute(["nvcc", "--dryrun", "-E", "-x", "cu", "/dev/null"]).stderr
    home = ctx.path(settings.partition("#$ TOP=")[2].partition("\n")[0] or "/").realpath
    release = ctx.execute([home.get_child("bin/nvcc"), "--version"]).stdout.strip().split("\n")[-1]
    if int(release.partition("cuda_")[2].partition(".")[0] or "0") < 12:
        return None, "it needs the toolkit of CUDA 12 or later"
    for header in ["cublas_v2.h", "cufft.h", "cusolverDn.h", "nccl.h", "nvrtc.h"]:
        if not home.get_child("include/" + header).exists and not ctx.path("/usr/include/" + header).exists:
            return None, header + " was not found"
    return home, release

def _cuda_toolkit_impl(ctx):
    home, release = _find_toolkit(ctx)
    if home:
        ctx.symlink(home.get_child("include"), "include")
    else:
        leave_out(ctx, "CUDA", reason = release)
    ctx.file("BUILD.bazel", _CUDA_BUILD.format(folder = home.get_child("lib64") if home else ""))
    ctx.file("toolkit.bzl", "NVCC = %r\nRELEASE = %r\n" % (str(home.get_child("bin/nvcc")) if home else "", release))

cuda_toolkit = repository_rule(_cuda_toolkit_impl, configure = True, environ = ["PATH"])
