"""C++ rules with the project's flags and include paths."""

load("@shardtensor_system//:options.bzl", "OPTIONS")

# CMakeLists.txt has the same flags, apart from the warnings.
_COPTS = [
    "-std=c++20",
    # Fused multiply-adds would make results depend on which cells a vector loop covers.
    "-ffp-contract=off",
    "-fno-semantic-interposition",
    "-Wall",
    "-Wextra",
    "-Wpedantic",
    "-Wconversion",
    "-Wno-sign-conversion",
    "-Wshadow",
    "-Wnon-virtual-dtor",
    "-Woverloaded-virtual",
    "-Wold-style-cast",
    # A file that tests an option without including build_options.h would take it to be off.
    "-Wundef",
] + select({
    # Clang 19 reports a deprecated call inside libstdc++ 12's stable_sort.
    Label("//tools/bazel:clang"): ["-Wno-deprecated-declarations"],
    # GCC 12 misfires on `"text" + std::string` (GCC bug 105329).
    "//conditions:default": ["-Wno-restrict"],
})

# Bazel's default mode does not optimise, and another workspace may well be in it.
_OPTIMISE = select({
    Label("//tools/bazel:fastbuild"): ["-O2"],
    "//conditions:default": [],
})

def if_option(name, values):
    """Returns `values` if the option SHARDTENSOR_`name` is on, and otherwise an empty list."""
    return values if OPTIONS[name] else []

# Files with a using-directive come last, so that it cannot reach a file that lacks it.
_JOIN = """
for file in $$(grep -L '^using namespace' $(SRCS); grep -l '^using namespace' $(SRCS)); do
  echo "#line 1 \\"$$file\\""
  cat "$$file"
done >$@
"""

def batched(name, srcs, size = 8):
    """Joins sources into fewer files, since most of the time to compile one goes on its headers.

    Their private names have to differ. Errors still give the original files and lines.

    Args:
      name: The start of the new files' names.
      srcs: A plain list of sources.
      size: The most sources in one file.

    Returns:
      The new files.
    """
    count = (len(srcs) + size - 1) // size
    for index in range(count):
        native.genrule(
            name = "%s_batch_%d" % (name, index),
            srcs = srcs[len(srcs) * index // count:len(srcs) * (index + 1) // count],
            outs = ["%s_batch_%d.cc" % (name, index)],
            cmd = _JOIN,
            visibility = ["//visibility:private"],
        )
    return ["%s_batch_%d.cc" % (name, index) for index in range(count)]

def library(name, copts = [], **kwargs):
    """Declares a part of the product, whose headers are included as "shardtensor/...".

    Args:
      name: The target's name.
      copts: Flags beyond the project's.
      **kwargs: Passed to cc_library.
    """
    is_under_prefix = native.package_name().split("/")[0] == "shardtensor"
    native.cc_library(
        name = name,
        # Without this, the shared library would lack the objects that nothing in it calls.
        alwayslink = True,
        copts = _COPTS + _OPTIMISE + copts,
        include_prefix = "shardtensor",
        linkstatic = True,
        strip_include_prefix = "/shardtensor" if is_under_prefix else "/",
        **kwargs
    )

def support_library(name, copts = [], **kwargs):
    """Declares code of a tool, example or test, whose headers are included by their full path."""
    native.cc_library(name = name, copts = _COPTS + copts, linkstatic = True, **kwargs)

def program(name, copts = [], **kwargs):
    """Declares an executable with the project's flags."""
    native.cc_binary(name = name, copts = _COPTS + copts, **kwargs)
