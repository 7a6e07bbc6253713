#pragma once

#include <functional>
#include <map>
#include <set>

#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// Returns the keys of a map.
template <typename Value>
std::set<std::string> names_in_map(const std::map<std::string, Value>& map) {
  std::set<std::string> names;
  for (const auto& [name, value] : map) names.insert(names.end(), name);
  return names;
}

/// The arrays of a format that has no groups, and allows any text as a name.
struct FlatArrays {
  std::string format;
  std::string attributes = "{}";
  std::set<std::string> names;
  /// These two are given one of the `names`. A format with no texts needs no `read_texts`.
  std::function<std::unique_ptr<StoreNode>(const std::string& name)> open;
  std::function<std::optional<TextArray>(const std::string& name)> read_texts = {};
};

/// Presents such arrays as a group. The slashes in a name make further groups, and a name that
/// cannot be such a path is escaped with "%".
class FlatGroup final : public StoreNode {
 public:
  explicit FlatGroup(FlatArrays arrays);

  /// Returns all the arrays of the file, by the names that they are stored with.
  const FlatArrays& arrays() const { return all_->arrays; }

  std::vector<std::string> members() const override;
  std::unique_ptr<StoreNode> open(const std::string& name) const override;
  std::optional<TextArray> read_texts(const std::string& name) const override;

 private:
  struct Contents {
    std::map<std::string, std::string> names_by_path;
    FlatArrays arrays;
  };

  FlatGroup(std::shared_ptr<const Contents> all, std::string prefix);

  std::shared_ptr<const Contents> all_;
  std::string prefix_;
};

}  // namespace shardtensor::internal
