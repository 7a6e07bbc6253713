"""The repository of the system's libraries: MPI, and those of tools/libraries.txt."""

_TABLE = Label("//tools:libraries.txt")
_FINDER = Label("//tools:lib/find_library.sh")
_TOOLKIT = Label("@shardtensor_cuda//:toolkit.bzl")

# Each library has a second target, for code that needs its headers but loads it at run time.
_TARGETS = """
cc_library(
    name = "{name}_headers",
    hdrs = glob(["{name}/**"], allow_empty = True),
    defines = {defines},
    includes = {includes},
    linkopts = {run_paths},
)

cc_library(name = "{name}", linkopts = {linkopts}, deps = [":{name}_headers"])
"""

_BUILD = """
package(default_visibility = ["//visibility:public"])

cc_library(name = "build_options", hdrs = ["options/shardtensor/build_options.h"], includes = ["options"])
"""

def _setting(ctx, name):
    value = (ctx.getenv("SHARDTENSOR_" + name) or "AUTO").upper()
    if value not in ["ON", "OFF", "AUTO"]:
        fail("SHARDTENSOR_%s is \"%s\"; set it to ON, OFF or AUTO" % (name, value))
    return value

def wanted(ctx, name):
    """Reads the option `name` from the environment.

    Args:
      ctx: A repository's context.
      name: The option's name without its prefix, such as "GLOO".

    Returns:
      "ON", "OFF" or "AUTO".
    """
    value = _setting(ctx, name)
    if value == "AUTO" and _setting(ctx, "AUTO") == "OFF":
        return "OFF"
    return value

def leave_out(ctx, name, reason):
    """Reports that the option `name` is off, or fails if it was set to ON.

    Args:
      ctx: A repository's context.
      name: The option's name without its prefix.
      reason: Why the part cannot be built.
    """
    if wanted(ctx, name) == "ON":
        fail("SHARDTENSOR_%s is ON, but %s" % (name, reason))

    # buildifier: disable=print
    print("shardtensor: leaving out SHARDTENSOR_%s: %s" % (name, reason))

def _targets(ctx, name, report):
    """Returns the targets of a library, given what find_library.sh printed for it."""
    found = {"define": [], "header": [], "link": []}
    for line in report.splitlines():
        kind, _, value = line.partition(" ")
        found[kind].append(value)

    # Bazel refuses include folders outside its execution root, so the headers are linked in.
    for header in found["header"]:
        link = "%s/%s" % (name, header.rpartition("/")[2])
        if not ctx.path(link).exists:
            ctx.symlink(header, link)
    return _TARGETS.format(
        name = name,
        defines = depset(found["define"]).to_list(),
        includes = [name] if found["header"] else [],
        linkopts = found["link"],
        run_paths = [flag for flag in found["link"] if flag.startswith("-Wl,-rpath,")],
    )

def _system_libraries_impl(ctx):
    lines = ctx.read(_TABLE).splitlines()
    rows = [line for line in lines if line[:1].isalpha()]
    needs = {line.split(" ")[1]: line.split(" ")[3] for line in lines if line.startswith("-")}
    names = depset(["mpi"] + [row.partition(" ")[0] for row in rows]).to_list()
    ctx.watch(_FINDER)
    options = {"CUDA": "NVCC = \"\"" not in ctx.read(_TOOLKIT)}
    build = _BUILD
    for name in names:
        report, reason = "", ""
        if name.isupper() and wanted(ctx, name) == "OFF":
            reason = "it is set to OFF"
        elif name in needs and not options[needs[name]]:
            reason = "it needs SHARDTENSOR_" + needs[name]
        else:
            result = ctx.execute([_FINDER, name])
            if result.return_code == 0:
                report = result.stdout
            else:
                reason = result.stderr.strip() or "it was not found"
        if name.isupper():
            options[name] = not reason
            if reason:
                leave_out(ctx, name, reason)
        elif reason and name in ["mpi", "absl"]:
            fail("shardtensor needs %s, but %s; run its tools/setup" % (name, reason))
        build += _targets(ctx, name.lower(), report)
    ctx.file("BUILD.bazel", build)
    ctx.file("options.bzl", "OPTIONS = %r\n" % options)
    ctx.file("options/shardtensor/build_options.h", "#pragma once\n" + "".join([
        "#define SHARDTENSOR_WITH_%s %d\n" % (name, int(is_on))
        for name, is_on in options.items()
    ]))

system_libraries = repository_rule(
    _system_libraries_impl,
    configure = True,
    # tools/setup changes the last of these whenever the system's packages change.
    environ = [
        "CC",
        "CMAKE_PREFIX_PATH",
        "LD_LIBRARY_PATH",
        "MPI_HOME",
        "PATH",
        "PKG_CONFIG_PATH",
        "SHARDTENSOR_PACKAGES",
    ],
)
