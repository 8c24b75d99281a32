// Precedes each C++ source. TORCH_LIBRARY normally registers while its library loads, where an error aborts the process
// and nothing can be undone. Here it only takes a note, and the loader registers and withdraws.
#pragma once

#include <torch/library.h>

#include <memory>
#include <string>
#include <vector>

namespace torch::detail {

struct __attribute__((visibility("hidden"))) DeferredLibrary {
    Library::Kind kind;
    void (*fill)(Library &);
    const char *space;
    std::optional<c10::DispatchKey> key;
    const char *file;
    uint32_t line;

    DeferredLibrary(Library::Kind kind, void (*fill)(Library &), const char *space,
                    std::optional<c10::DispatchKey> key, const char *file, uint32_t line)
        : kind(kind), fill(fill), space(space), key(key), file(file), line(line) {
        noted().push_back(this);
    }

    static std::vector<const DeferredLibrary *> &noted() {
        static std::vector<const DeferredLibrary *> all;
        return all;
    }

    static std::vector<std::unique_ptr<Library>> &registered() {
        static auto *all = new std::vector<std::unique_ptr<Library>>;  // not destroyed at exit, when torch may be gone
        return *all;
    }
};

}  // namespace torch::detail

#define TorchLibraryInit DeferredLibrary

extern "C" __attribute__((weak)) void fg_withdraw() {
    auto &all = torch::detail::DeferredLibrary::registered();
    while (!all.empty()) all.pop_back();
}

// The namespace of each TORCH_LIBRARY and TORCH_LIBRARY_FRAGMENT in turn, and then null.
extern "C" __attribute__((weak)) const char *fg_namespace(int position) {
    for (const auto *note : torch::detail::DeferredLibrary::noted()) {
        if (note->kind != torch::Library::IMPL && !position--) return note->space;
    }
    return nullptr;
}

// Returns null, or the reason why nothing was registered.
extern "C" __attribute__((weak)) const char *fg_register() {
    using torch::Library;
    using torch::detail::DeferredLibrary;
    static std::string reason;
    try {
        for (const auto *note : DeferredLibrary::noted()) {
            bool defines = note->kind != Library::IMPL;
            auto &library = DeferredLibrary::registered().emplace_back(std::make_unique<Library>(
                defines ? Library::FRAGMENT : Library::IMPL, note->space, note->key, note->file, note->line));
            note->fill(*library);
        }
        return nullptr;
    } catch (const c10::Error &error) {
        reason = error.what_without_backtrace();
    } catch (const std::exception &error) {
        reason = error.what();
    }
    fg_withdraw();
    return reason.c_str();
}
