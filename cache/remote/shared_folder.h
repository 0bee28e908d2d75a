// The bundles in a cache folder that several hosts share. It relies on rename, and on no lock.
#pragma once

#include <cstdint>
#include <functional>

#include "cache/local/folder.h"
#include "cache/remote/backend.h"

namespace kiln {

class SharedFolder final : public RemoteBackend {
 public:
  struct File {
    Key key;
    std::int64_t bytes;
    std::int64_t last_used;  // in seconds since 1970
  };

  explicit SharedFolder(Folder folder) : folder_(std::move(folder)), root_(folder_.bundles_path()) {}

  const std::string& name() const override { return root_; }
  bool has(Kind kind, const Key& key) override;
  std::optional<std::string> get(Kind kind, const Key& key) override;
  void put(Kind kind, const Key& key, std::string_view bundle) override;

  std::string path_of(Kind kind, const Key& key) const;
  // Also deletes the drafts that killed writers left long ago.
  void for_each(Kind kind, const std::function<void(const File&)>& visit) const;
  // Returns whether it was there.
  bool erase(Kind kind, const Key& key) const;
  // If the plans take more than `max_bytes`, evicts the least recently used, but none that `keeps` holds for.
  // Returns the last use of the last one that it evicted, or 0.
  std::int64_t evict(std::int64_t max_bytes, const std::function<bool(const Key&)>& keeps) const;
  // Does nothing in a folder that cannot be written.
  void record_use(const Key& plan) const;

 private:
  Folder folder_;
  std::string root_;
};

}  // namespace kiln
