workspace(name = "shardtensor")

load("//tools/bazel:repositories.bzl", "shardtensor_repositories")

shardtensor_repositories()
