// The object that NIXL calls. It converts between the standard containers and plain bytes.
#include <exception>

#include "agent.h"

namespace gdrw {
namespace {

Bytes lend(const std::string &text) {
    return {text.data(), text.size()};
}

void add(std::string &out, std::string first, const std::string &) {
    out = std::move(first);
}

// This serves both the parameters and the notifications.
template <class Pairs> void add(Pairs &out, std::string first, std::string second) {
    out.insert(out.end(), {std::move(first), std::move(second)});
}

// A `Sink` whose context is an `Out`.
template <class Out> bool sink(void *out, Bytes first, Bytes second) noexcept try {
    add(*static_cast<Out *>(out), std::string(first.start, first.len),
        std::string(second.start, second.len));
    return true;
} catch (const std::exception &) {
    return false;
}

std::vector<MemoryKind> memory_kinds() noexcept try {
    return {MemoryKind::host, MemoryKind::gpu};
} catch (const std::exception &) {
    return {};
}

} // namespace

// NIXL calls the virtual methods by their places, so their order must not change.
class Engine {
  public:
    explicit Engine(const EngineSettings &settings)
        : fields{settings.backend_name, *settings.parameters, {}, {}, false, settings.agent_name,
                 false} {
        std::vector<Bytes> parameters;
        for (const auto &[name, value] : fields.parameters)
            parameters.insert(parameters.end(), {lend(name), lend(value)});
        fields.has_failed_to_start = gdrw_nixl_new(lend(fields.agent_name), parameters.data(),
                                                   parameters.size(), &agent) != Status::success;
    }

    virtual ~Engine() { gdrw_nixl_free(agent); }

    virtual bool reaches_other_agents() const { return true; }
    virtual bool reaches_its_own_agent() const { return true; }
    virtual bool has_notifications() const { return true; }
    virtual std::vector<MemoryKind> kinds_of_memory() const { return memory_kinds(); }

    virtual Status register_region(const Region &region, const MemoryKind &kind, RegionId &out) {
        return gdrw_nixl_register(agent, kind, region.range.address, region.range.len, &out);
    }
    virtual Status deregister_region(RegionId id) { return gdrw_nixl_deregister(agent, id); }

    virtual Status connect(const std::string &peer) { return gdrw_nixl_connect(agent, lend(peer)); }
    virtual Status remove_peer(const std::string &peer) {
        return gdrw_nixl_remove_remote(agent, lend(peer));
    }
    virtual Status unload_region(RegionId id) { return gdrw_nixl_unload_region(agent, id); }

    virtual Status prepare(const Operation &operation, const DescriptorList &local,
                           const DescriptorList &remote, const std::string &peer, Transfer *&out,
                           const TransferOptions *) const {
        return gdrw_nixl_prepare(agent, lend(peer), operation == Operation::read,
                                 local.descriptors.data(), local.descriptors.size(),
                                 remote.descriptors.data(), remote.descriptors.size(), &out);
    }
    virtual Status post(const Operation &, const DescriptorList &, const DescriptorList &,
                        const std::string &, Transfer *const &transfer,
                        const TransferOptions *options) const {
        if (!options || !options->has_message)
            return gdrw_nixl_post(agent, transfer, nullptr);
        const Bytes message = lend(options->message);
        return gdrw_nixl_post(agent, transfer, &message);
    }
    virtual Status check(const Transfer *transfer) const { return gdrw_nixl_check(transfer); }
    virtual Status release(Transfer *transfer) const { return gdrw_nixl_release(transfer); }

    // With these a kernel would make transfers itself. We read none of their arguments.
    virtual Status view_remote_memory() const { return Status::unsupported; }
    virtual Status view_local_memory() const { return Status::unsupported; }
    virtual void release_view() const {}

    virtual Status describe_region(RegionId id, std::string &out) const {
        return gdrw_nixl_region_name(agent, id, sink<std::string>, &out);
    }
    virtual Status describe_agent(std::string &out) const {
        return gdrw_nixl_metadata(agent, sink<std::string>, &out);
    }
    virtual Status add_peer(const std::string &peer, const std::string &description) {
        return gdrw_nixl_add_remote(agent, lend(peer), lend(description));
    }
    virtual Status load_remote_region(const Region &region, const MemoryKind &, const std::string &,
                                      RegionId &out) {
        return gdrw_nixl_load_region(agent, lend(region.description), region.range.address, &out);
    }
    virtual Status load_own_region(RegionId id, RegionId &out) {
        return gdrw_nixl_load_own_region(agent, id, &out);
    }

    virtual Status take_notifications(Notifications &out) {
        return gdrw_nixl_take_notifications(agent, sink<Notifications>, &out);
    }
    virtual Status notify(const std::string &peer, const std::string &message) const {
        return gdrw_nixl_notify(agent, lend(peer), lend(message));
    }

    virtual Status query_storage() const { return Status::unsupported; }
    virtual Status estimate_cost() const { return Status::unsupported; }

  private:
    EngineFields fields;
    Agent *agent = nullptr;
};

namespace {

Engine *create_engine(const EngineSettings *settings) noexcept try {
    return new Engine(*settings);
} catch (const std::exception &) {
    return nullptr;
}

Parameters default_parameters() noexcept {
    Parameters parameters;
    gdrw_nixl_list_parameters(sink<Parameters>, &parameters);
    return parameters;
}

} // namespace

extern "C" const Plugin *gdrw_nixl_plugin() noexcept {
    static const Plugin plugin = {1,
                                  create_engine,
                                  [](Engine *engine) { delete engine; },
                                  [] { return "GDRW"; },
                                  [] { return GDRW_VERSION; },
                                  default_parameters,
                                  memory_kinds};
    return &plugin;
}

} // namespace gdrw
