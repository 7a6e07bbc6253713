#include "shardtensor/io/formats/flat_group.h"

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <algorithm>

namespace shardtensor::internal {
namespace {

bool has_member_below(const std::map<std::string, std::string>& members, const std::string& path) {
  const auto next = members.lower_bound(path + "/");
  return next != members.end() && next->first.starts_with(path + "/");
}

// Returns whether `name` is a path that `open_below` can follow, through no other array.
bool is_plain_member_path(const std::string& name, const std::set<std::string>& names) {
  constexpr int kMaxSlashes = 30;
  if (std::ranges::count(name, '/') > kMaxSlashes || name.find('\0') != std::string::npos)
    return false;
  size_t end = 0;
  for (const std::string& part : std::vector<std::string>(absl::StrSplit(name, '/'))) {
    end += part.size();
    if (part.empty() || part == "." || part == "..") return false;
    if (end < name.size() && names.contains(name.substr(0, end))) return false;
    ++end;
  }
  return true;
}

std::map<std::string, std::string> member_paths_of(const std::set<std::string>& names) {
  std::map<std::string, std::string> members;
  std::vector<std::string> others;
  for (const std::string& name : names) {
    if (is_plain_member_path(name, names)) {
      members[name] = name;
    } else {
      others.push_back(name);
    }
  }
  for (const std::string& name : others) {
    std::string path = absl::StrReplaceAll(name, {{"%", "%25"}, {"/", "%2F"}, {{"\0", 1}, "%00"}});
    while (path.empty() || path == "." || path == ".." || members.contains(path) ||
           has_member_below(members, path))
      path += '%';
    members[path] = name;
  }
  return members;
}

}  // namespace

FlatGroup::FlatGroup(FlatArrays arrays)
    : FlatGroup(std::make_shared<const Contents>(
                    Contents{member_paths_of(arrays.names), std::move(arrays)}),
                "") {}

FlatGroup::FlatGroup(std::shared_ptr<const Contents> all, std::string prefix)
    : all_(std::move(all)), prefix_(std::move(prefix)) {
  entry_.format = arrays().format;
  if (prefix_.empty()) entry_.attributes = arrays().attributes;
}

std::vector<std::string> FlatGroup::members() const {
  std::vector<std::string> names;
  for (auto next = all_->names_by_path.lower_bound(prefix_);
       next != all_->names_by_path.end() && next->first.starts_with(prefix_); ++next) {
    const std::string rest = next->first.substr(prefix_.size());
    std::string name = rest.substr(0, rest.find('/'));
    if (names.empty() || names.back() != name) names.push_back(std::move(name));
  }
  std::ranges::sort(names);
  return names;
}

std::unique_ptr<StoreNode> FlatGroup::open(const std::string& name) const {
  const std::string path = prefix_ + name;
  if (const auto found = all_->names_by_path.find(path); found != all_->names_by_path.end())
    return arrays().open(found->second);
  if (!has_member_below(all_->names_by_path, path)) return nullptr;
  return std::unique_ptr<StoreNode>(new FlatGroup(all_, path + "/"));
}

std::optional<TextArray> FlatGroup::read_texts(const std::string& name) const {
  const auto found = all_->names_by_path.find(prefix_ + name);
  if (found == all_->names_by_path.end() || !arrays().read_texts) return std::nullopt;
  return arrays().read_texts(found->second);
}

}  // namespace shardtensor::internal
