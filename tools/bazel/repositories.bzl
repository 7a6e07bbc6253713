"""External repositories, all made from what the system has installed."""

load(":cuda_toolkit.bzl", "cuda_toolkit")
load(":system_libraries.bzl", "system_libraries")

def _bazel_rules_impl(ctx):
    if ctx.attr.system_copy and ctx.path(ctx.attr.system_copy).exists:
        for entry in ctx.path(ctx.attr.system_copy).readdir():
            ctx.symlink(entry, entry.basename)
        return
    folder = ctx.attr.file.rpartition("/")[0]
    ctx.file(folder + "/BUILD.bazel" if folder else "BUILD.bazel")
    ctx.file(ctx.attr.file, "".join([
        "def {0}(**kwargs):\n    {1}\n".format(name, "native.%s(**kwargs)" % name if ctx.attr.is_native else "pass")
        for name in ctx.attr.rules
    ]))

# Bazel's own tools load these rule sets, even for C++ alone. Without the distribution's copy, one
# file that defines the `rules` is enough.
_bazel_rules = repository_rule(_bazel_rules_impl, attrs = {
    "file": attr.string(),
    "is_native": attr.bool(default = True),
    "rules": attr.string_list(),
    "system_copy": attr.string(),
})

def _declare(repository_rule, name, **kwargs):
    if not native.existing_rule(name):
        repository_rule(name = name, **kwargs)

# buildifier: disable=unnamed-macro
def shardtensor_repositories(bazel_rules = True):
    """Declares the repositories that @shardtensor needs and the workspace does not have yet.

    Args:
      bazel_rules: Whether to supply rules_cc, bazel_skylib and rules_python, which Bazel would
        otherwise download.
    """
    if bazel_rules:
        _declare(
            _bazel_rules,
            "rules_cc",
            system_copy = "/usr/share/bazel/rules/cc",
            file = "cc/defs.bzl",
            rules = ["cc_binary", "cc_import", "cc_library", "cc_test", "cc_toolchain", "cc_toolchain_suite"],
        )
        _declare(
            _bazel_rules,
            "bazel_skylib",
            system_copy = "/usr/share/bazel/tools/skylib",
            file = "bzl_library.bzl",
            rules = ["bzl_library"],
            is_native = False,
        )
        _declare(
            _bazel_rules,
            "rules_python",
            file = "python/defs.bzl",
            rules = ["py_binary", "py_library", "py_test"],
        )
    _declare(cuda_toolkit, "shardtensor_cuda")
    _declare(system_libraries, "shardtensor_system")

def _system_impl(_ctx):
    cuda_toolkit(name = "shardtensor_cuda")
    system_libraries(name = "shardtensor_system")

# MODULE.bazel uses this extension.
system = module_extension(_system_impl)
