#include "container.h"

#include <charconv>

#include "json.h"

namespace normopt::runtime {
namespace {

// normopt/compiler/file.py writes these.
constexpr Index kVersion = 1;
constexpr const char *kStamp = "normopt", *kProgram = "normopt.json";
constexpr const char* kMetadata = "__metadata__";
constexpr Index kMostJsonBytes = 100'000'000;  // safetensors' own limit on a header

std::string read_text(const Source& source, Index offset, Index bytes) {
    std::string text(bytes, 0);
    source.read(offset, bytes, text.data());
    return text;
}

Index header_bytes(const Source& source) {
    const std::string first = read_text(source, 0, std::min<Index>(9, source.size()));
    std::uint64_t bytes = 0;
    std::memcpy(&bytes, first.data(), std::min(first.size(), sizeof bytes));
    if (first.size() < 9 || first[8] != '{' || bytes > kMostJsonBytes) {
        const std::string& name = source.name();
        const bool onnx = name.size() > 5 && name.substr(name.size() - 5) == ".onnx";
        const char* const kind = onnx ? "an ONNX file, " : first.empty() ? "empty, and " : "";
        throw BadFile(name + " is " + kind + "not a .normopt file. " + kWriteOne);
    }
    if (8 + Index(bytes) > source.size()) throw Malformed("it is truncated within its header");
    return bytes;
}

std::uint64_t hexadecimal(const Value& value) {
    const char *const first = value.text().data(), *const end = first + value.text().size();
    std::uint64_t number;
    const auto read = std::from_chars(first, end, number, 16);
    if (read.ptr != end || read.ec != std::errc()) throw Malformed(in_quotes(value.text()) + " is no checksum");
    return number;
}

// The tensors must cover the rest of the file, each byte once.
StoredTensors locate(const Value& header, Index start, Index file_bytes) {
    StoredTensors tensors;
    std::vector<std::pair<Index, Index>> spans;
    for (const auto& item : header.map()) {
        if (item.first == kMetadata) continue;
        within("the tensor " + in_quotes(item.first), [&] {
            const auto& ends = item.second.member("data_offsets").list(2);
            const Index first = ends[0].integer(0, Index(1) << 62), end = ends[1].integer(first, Index(1) << 62);
            spans.emplace_back(start + first, start + end);
            if (!tensors.emplace(item.first, Stored{start + first, end - first, 0}).second) {
                throw Malformed("it is defined twice");
            }
        });
    }
    std::sort(spans.begin(), spans.end());
    Index covered = start;
    for (const auto& [first, end] : spans) {
        if (std::exchange(covered, end) != first) throw Malformed("its tensors overlap, or leave a gap");
    }
    if (covered != file_bytes) {
        throw Malformed((file_bytes < covered ? "it is truncated: it has " : "it has ") + std::to_string(file_bytes) +
                        " bytes, not " + std::to_string(covered));
    }
    return tensors;
}

}  // namespace

Container::Container(const Kernels& kernels, const Source& source) {
    const Index start = 8 + header_bytes(source);
    const Value header = parse_json(read_text(source, 8, start - 8), "the header");
    if (header[kMetadata].is_null() || header[kMetadata][kStamp].is_null()) {
        throw BadFile(source.name() + " is a safetensors file with no program in it. " + kWriteOne);
    }
    const Value stamp = parse_json(header[kMetadata][kStamp].text(), "the header");
    const Index version = stamp.member("version").integer();
    if (version > kVersion) {
        throw BadFile(source.name() + " is of version " + std::to_string(version) + ", and this runtime reads up to " +
                      std::to_string(kVersion) + ". Upgrade normopt.");
    }
    if (version < 1) throw Malformed("there is no version " + std::to_string(version));

    constants = locate(header, start, source.size());
    const auto stored = constants.extract(kProgram);
    if (!stored) throw Malformed(in_quotes(kProgram) + " is missing");
    if (stored.mapped().bytes > kMostJsonBytes) throw Malformed("the program has more than 100 MB");
    const std::string text = read_text(source, stored.mapped().offset, stored.mapped().bytes);
    if (kernels.checksum(text.data(), text.size(), 0) != hexadecimal(stamp.member("checksum"))) {
        throw Malformed("the program's checksum is wrong");
    }
    JsonMembers members;
    program = parse_json(text, "the program", &members);
    interface_json = members["interface"];

    std::unordered_map<std::string_view, const Value*> checksums;
    for (const auto& [name, checksum] : program.member("checksums").map()) checksums.emplace(name, &checksum);
    for (auto& [name, constant] : constants) {
        const auto found = checksums.find(name);
        if (found == checksums.end()) throw Malformed(in_quotes(name) + " has no checksum");
        constant.checksum = hexadecimal(*found->second);
    }
}

}  // namespace normopt::runtime
