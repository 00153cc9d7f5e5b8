// Where a model's bytes come from: a file, or the caller's memory.
#pragma once

#include <string>

#include "cpu/shape.h"

namespace normopt::runtime {

constexpr const char* kWriteOne = "Write one with `normopt convert MODEL --format native`.";

class Source {
public:
    // Takes the file, or a bundle's folder that holds one. Throws std::system_error or `BadFile`.
    explicit Source(const std::string& path);
    Source(const void* data, Index bytes) : name_("the model in memory"), size_(bytes), data_(data) {}
    Source(const Source&) = delete;
    ~Source();

    const std::string& name() const { return name_; }
    Index size() const { return size_; }

    // On any thread. Throws `Malformed`.
    void read(Index offset, Index bytes, void* to) const;

private:
    std::string name_;
    Index size_;
    const void* data_ = nullptr;
    int descriptor_ = -1;
};

}  // namespace normopt::runtime
