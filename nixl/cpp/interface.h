// What NIXL passes to a plug-in and reads from it, in the releases that ../src/release.rs lists.
//
// NIXL's packages have no headers. These types have our own names, and the layouts that the binary
// interface needs. A field that follows the last one that we use is left out.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#if !defined(__GLIBCXX__) || !_GLIBCXX_USE_CXX11_ABI || defined(_GLIBCXX_DEBUG)
#error "The NIXL plug-in needs libstdc++ with the C++11 ABI. To leave it out, set CXX=none."
#endif

namespace gdrw {

// ../src/status.rs has the other values.
enum class Status : int { success = 0, unsupported = -9 };
enum class MemoryKind : int { host = 0, gpu = 1 };
enum class Operation : int { read = 0, write = 1 };

using Parameters = std::unordered_map<std::string, std::string>;
// Each has the sender's name and the message.
using Notifications = std::vector<std::pair<std::string, std::string>>;

// NIXL takes this for a pointer, but only stores it. A prepared list can outlive its regions, so we
// give it numbers, which can be checked.
using RegionId = uint64_t;
// Rust's `agent::Transfer`. NIXL only stores its address.
struct Transfer;

struct Range {
    uint64_t address, len, device;
};

struct Region {
    Range range;
    // For a peer's region, this is what its `describe_region` gave.
    std::string description;
};

struct Descriptor {
    Range range;
    RegionId region;
};

struct DescriptorList {
    const void *vtable;
    MemoryKind kind;
    std::vector<Descriptor> descriptors;
};

struct TransferOptions {
    std::string message;
    bool has_message;
};

struct EngineSettings {
    std::string agent_name;
    std::string backend_name;
    const Parameters *parameters;
};

// NIXL reads these directly. In an engine they follow the address of the virtual table.
struct EngineFields {
    std::string backend_name;
    Parameters parameters;
    // NIXL takes this list's events under that lock. It stays empty, so any type will do.
    std::vector<char> telemetry;
    std::mutex telemetry_lock;
    bool has_failed_to_start;
    std::string agent_name;
    bool has_telemetry;
};

class Engine;

struct Plugin {
    int interface_version;
    Engine *(*create_engine)(const EngineSettings *);
    void (*destroy_engine)(Engine *);
    const char *(*name)();
    const char *(*version)();
    Parameters (*default_parameters)();
    std::vector<MemoryKind> (*memory_kinds)();
};

} // namespace gdrw
