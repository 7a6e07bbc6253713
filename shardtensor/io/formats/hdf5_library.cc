#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include <absl/strings/str_join.h>
#include <dlfcn.h>
#include <link.h>

#include <mutex>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/hdf5_library.h"

namespace shardtensor::internal {
namespace {

// This is H5L_info_t of all releases. Since 1.12 a hard link has a token of two words, of which the
// first is the address.
struct Hdf5LinkInfo {
  H5L_type_t type;
  bool has_creation_order;
  int64_t creation_order;
  H5T_cset_t character_set;
  uint64_t value[2];
};
static_assert(offsetof(Hdf5LinkInfo, value) == offsetof(H5L_info_t, u) &&
              sizeof(Hdf5LinkInfo) >= sizeof(H5L_info_t));

using LinkVisitor = herr_t(hid_t, const char*, const Hdf5LinkInfo*, void*);
using GetLinkInfo = herr_t(hid_t, const char*, Hdf5LinkInfo*, hid_t);
using IterateLinks = herr_t(hid_t, H5_index_t, H5_iter_order_t, hsize_t*, LinkVisitor*, void*);
using GetChunkSize = herr_t(hid_t, const hsize_t*, hsize_t*);
using ReadChunk = herr_t(hid_t, hid_t, const hsize_t*, uint32_t*, void*);
using ReadSizedChunk = herr_t(hid_t, hid_t, const hsize_t*, uint32_t*, void*, size_t*);
using OldErrorHandler = herr_t(void*);
using GetOldErrorHandler = herr_t(OldErrorHandler**, void**);
using SetOldErrorHandler = herr_t(OldErrorHandler*, void*);

}  // namespace

// Only some releases have these functions. Weak references are null where a function is missing,
// and unlike dlsym they also find an HDF5 that was linked statically.
[[gnu::weakref("H5Literate")]] static IterateLinks weak_iterate;
[[gnu::weakref("H5Literate2")]] static IterateLinks weak_iterate2;
[[gnu::weakref("H5Lget_info")]] static GetLinkInfo weak_link_info;
[[gnu::weakref("H5Lget_info2")]] static GetLinkInfo weak_link_info2;
[[gnu::weakref("H5Dget_chunk_storage_size")]] static GetChunkSize weak_chunk_size;
[[gnu::weakref("H5Dread_chunk")]] static ReadChunk weak_read_chunk;
[[gnu::weakref("H5Dread_chunk2")]] static ReadSizedChunk weak_read_chunk2;
[[gnu::weakref("H5Eget_auto1")]] static GetOldErrorHandler weak_get_auto1;
[[gnu::weakref("H5Eset_auto1")]] static SetOldErrorHandler weak_set_auto1;

namespace {

// Returns the name of the program or library that defines a function, or null if that is unknown.
// A program that is not position-independent has only a stub for a function whose address it takes.
const char* file_defining(void* function) {
  Dl_info place = {};
  void* symbol = nullptr;
  if (dladdr1(function, &place, &symbol, RTLD_DL_SYMENT) == 0) return nullptr;
  const bool is_stub = symbol != nullptr && static_cast<ElfW(Sym)*>(symbol)->st_shndx == SHN_UNDEF;
  return is_stub ? nullptr : place.dli_fname;
}

// Describes the HDF5 that the process's calls reach.
struct BoundHdf5 {
  BoundHdf5() {
    // These are all the functions that we call directly.
    find_clash(
        H5get_libversion, H5open, H5free_memory, H5Aexists, H5Aget_space, H5Aget_type, H5Aiterate2,
        H5Aopen, H5Aread, H5Dget_create_plist, H5Dget_space, H5Dget_storage_size, H5Dget_type,
        H5Dread, H5Eauto_is_v2, H5Eclear2, H5Eget_auto2, H5Eset_auto2, H5Ewalk2, H5Fopen,
        H5Gget_create_plist, H5Gopen2, H5Idec_ref, H5Iget_type, H5Lexists, H5Lget_val,
        H5Lunpack_elink_val, H5Oopen, H5Pcreate, H5Pexist, H5Pfill_value_defined, H5Pget_chunk,
        H5Pget_chunk_opts, H5Pget_external_count, H5Pget_fill_value, H5Pget_filter2, H5Pget_layout,
        H5Pget_link_creation_order, H5Pget_nfilters, H5Pget_virtual_count, H5Pget_virtual_dsetname,
        H5Pget_virtual_filename, H5Pget_virtual_srcspace, H5Pget_virtual_vspace, H5Pinsert2,
        H5Pset_elink_cb, H5Pset_sieve_buf_size, H5Pset_vlen_mem_manager, H5Screate,
        H5Screate_simple, H5Sget_regular_hyperslab, H5Sget_select_type, H5Sget_simple_extent_dims,
        H5Sget_simple_extent_ndims, H5Sget_simple_extent_npoints, H5Sget_simple_extent_type,
        H5Sis_regular_hyperslab, H5Sselect_hyperslab, H5Tconvert, H5Tequal, H5Tget_class,
        H5Tget_member_index, H5Tget_member_name, H5Tget_member_offset, H5Tget_member_type,
        H5Tget_nmembers, H5Tget_order, H5Tget_precision, H5Tget_sign, H5Tget_size, H5Tget_super,
        H5Tis_variable_str, H5Zfilter_avail);
    iterate = own(weak_iterate2) != nullptr ? weak_iterate2 : weak_iterate;
    link_info = own(weak_link_info2) != nullptr ? weak_link_info2 : weak_link_info;
    find_clash(iterate, link_info);
    if (!other_file.empty()) return;
    chunk_size = own(weak_chunk_size);
    read_chunk = own(weak_read_chunk);
    read_chunk2 = own(weak_read_chunk2);
    get_auto1 = own(weak_get_auto1);
    set_auto1 = own(weak_set_auto1);
    unsigned patch = 0;
    H5get_libversion(&major, &minor, &patch);
    release = absl::StrFormat("%d.%d.%d", major, minor, patch);
  }

  template <typename... Functions>
  void find_clash(Functions*... functions) {
    for (void* function : {reinterpret_cast<void*>(functions)...}) {
      const char* found = file_defining(function);
      if (found != nullptr && file.empty()) file = found;
      if (found != nullptr && file != found) other_file = found;
    }
  }

  // Returns `function`, or null if it belongs to another HDF5.
  template <typename Function>
  Function* own(Function* function) const {
    const char* found = file_defining(reinterpret_cast<void*>(function));
    return found == nullptr || file == found ? function : nullptr;
  }

  std::string file;
  // If a function that we need is in a second file, this names that file.
  std::string other_file;
  unsigned major = 0;
  unsigned minor = 0;
  std::string release;
  IterateLinks* iterate = nullptr;
  GetLinkInfo* link_info = nullptr;
  GetChunkSize* chunk_size = nullptr;
  ReadChunk* read_chunk = nullptr;
  ReadSizedChunk* read_chunk2 = nullptr;
  GetOldErrorHandler* get_auto1 = nullptr;
  SetOldErrorHandler* set_auto1 = nullptr;
};

// This is never destroyed, because the host's static objects may hold handles.
const BoundHdf5& bound_hdf5() {
  static const BoundHdf5* const kInstance = new BoundHdf5;
  return *kInstance;
}

// The holder of an `Hdf5Lock` may use this state.
struct Hdf5State {
  // HDF5 refuses to return a handler through the other interface than the one that set it.
  void silence_errors() {
    unsigned is_v2 = 1;
    H5Eauto_is_v2(H5E_DEFAULT, &is_v2);
    const BoundHdf5& hdf5 = bound_hdf5();
    has_old_handler = is_v2 == 0 && hdf5.get_auto1 != nullptr && hdf5.set_auto1 != nullptr;
    if (has_old_handler) {
      hdf5.get_auto1(&old_handler, &handler_data);
      hdf5.set_auto1(nullptr, nullptr);
    } else {
      H5Eget_auto2(H5E_DEFAULT, &handler, &handler_data);
      H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
    }
  }

  void restore_errors() const {
    H5Eclear2(H5E_DEFAULT);
    if (has_old_handler) {
      bound_hdf5().set_auto1(old_handler, handler_data);
    } else {
      H5Eset_auto2(H5E_DEFAULT, handler, handler_data);
    }
  }

  // H5close destroys every object, so a marked one of ours is missing afterwards.
  void detect_close() {
    constexpr const char* kMark = "shardtensor";
    if (marked_list >= 0 && H5Pexist(marked_list, kMark) > 0) return;
    ++generation;
    marked_list = H5Pcreate(H5P_CLS_LINK_ACCESS_ID_g);
    H5Pinsert2(marked_list, kMark, 0, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
               nullptr);
  }

  std::recursive_mutex mutex;
  int lock_depth = 0;
  bool has_old_handler = false;
  OldErrorHandler* old_handler = nullptr;
  H5E_auto2_t handler = nullptr;
  void* handler_data = nullptr;
  hid_t marked_list = -1;
  // This counts the times that HDF5 has been found newly initialised.
  uint64_t generation = 0;
};

Hdf5State& hdf5_state() {
  static auto* const kInstance = new Hdf5State;
  return *kInstance;
}

// Each new file format has raised the version of the superblock, or of a message in an object's
// header. A bad version of anything else means that an address is damaged.
bool tells_of_newer_format(const std::string& reason) {
  const auto has = [&](const char* word) { return reason.find(word) != std::string::npos; };
  return has("version") && (has("message") || has("superblock"));
}

}  // namespace

void require_one_hdf5() {
  const BoundHdf5& hdf5 = bound_hdf5();
  if (!hdf5.other_file.empty()) {
    fail(ErrorCode::kUnavailable,
         "cannot be read, because two HDF5 libraries clash in this program: some functions come "
         "from %s, and others from %s; link a shared HDF5 from 1.10 to 2.x, or hide a "
         "static one with -Wl,--exclude-libs,ALL",
         in_quotes(hdf5.file), in_quotes(hdf5.other_file));
  }
  const bool is_known =
      hdf5.major == 1 ? hdf5.minor >= 10 : hdf5.major == 2 || hdf5.major == H5_VERS_MAJOR;
  if (!is_known || hdf5.iterate == nullptr || hdf5.link_info == nullptr) {
    fail(ErrorCode::kUnavailable,
         "cannot be read, because this program's HDF5 %s in %s clashes with the HDF5 %d.%d that "
         "shardtensor was built for; link a release from 1.10 to 2.x",
         hdf5.release, in_quotes(hdf5.file), H5_VERS_MAJOR, H5_VERS_MINOR);
  }
}

Hdf5Lock::Hdf5Lock() {
  Hdf5State& state = hdf5_state();
  state.mutex.lock();
  if (state.lock_depth++ > 0) return;
  H5open();
  state.silence_errors();
  state.detect_close();
}

Hdf5Lock::~Hdf5Lock() {
  Hdf5State& state = hdf5_state();
  if (--state.lock_depth == 0) state.restore_errors();
  state.mutex.unlock();
}

void fail_hdf5() {
  std::vector<std::string> reasons;
  const auto collect = [](unsigned depth, const H5E_error2_t* error, void* found) {
    if (depth < 3 && error->desc != nullptr)
      static_cast<std::vector<std::string>*>(found)->emplace_back(error->desc);
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, collect, &reasons);
  if (!reasons.empty() && tells_of_newer_format(reasons[0])) {
    fail_io(
        "is damaged, or has a newer format than this program's HDF5 %s can read (%s); if it is "
        "whole, use a later HDF5, or write "
        "the file in an earlier format",
        bound_hdf5().release, in_quotes(reasons[0]));
  }
  fail_io("cannot be read by HDF5 (%s); check that it is whole, and that no writer has it open",
          in_quotes(absl::StrJoin(reasons, "; ")));
}

Hdf5Handle::Hdf5Handle(hid_t id) : id_(hdf5_checked(id)), generation_(hdf5_state().generation) {}

Hdf5Handle::~Hdf5Handle() {
  if (id_ < 0) return;
  const Hdf5Lock lock;
  if (!was_closed()) H5Idec_ref(id_);
}

bool Hdf5Handle::was_closed() const { return generation_ != hdf5_state().generation; }

Hdf5Handle::operator hid_t() const {
  if (was_closed())
    fail_io("was closed by the program's call of H5close; call that only between reads");
  return id_;
}

std::vector<Hdf5Link> hdf5_links_of(hid_t group) {
  std::vector<Hdf5Link> links;
  const auto collect = [](hid_t, const char* name, const Hdf5LinkInfo* info, void* found) {
    static_cast<std::vector<Hdf5Link>*>(found)->push_back({name, info->type, info->value[0]});
    return 0;
  };
  hdf5_checked(bound_hdf5().iterate(group, H5_INDEX_NAME, H5_ITER_INC, nullptr, collect, &links));
  return links;
}

std::optional<Hdf5Link> find_hdf5_link(hid_t group, const std::string& path) {
  if (hdf5_checked(H5Lexists(group, path.c_str(), H5P_DEFAULT)) == 0) return std::nullopt;
  Hdf5LinkInfo info = {};
  hdf5_checked(bound_hdf5().link_info(group, path.c_str(), &info, H5P_DEFAULT));
  return Hdf5Link{path.substr(path.rfind('/') + 1), info.type, info.value[0]};
}

bool can_read_raw_chunks() {
  const BoundHdf5& hdf5 = bound_hdf5();
  return hdf5.chunk_size != nullptr && (hdf5.read_chunk != nullptr || hdf5.read_chunk2 != nullptr);
}

hsize_t raw_chunk_size(hid_t dataset, const hsize_t* offset) {
  hsize_t size = 0;
  return bound_hdf5().chunk_size(dataset, offset, &size) < 0 ? 0 : size;
}

uint32_t read_raw_chunk(hid_t dataset, const hsize_t* offset, std::span<std::byte> into) {
  const BoundHdf5& hdf5 = bound_hdf5();
  uint32_t skipped = 0;
  size_t size = into.size();
  hdf5_checked(hdf5.read_chunk2 != nullptr
                   ? hdf5.read_chunk2(dataset, H5P_DEFAULT, offset, &skipped, into.data(), &size)
                   : hdf5.read_chunk(dataset, H5P_DEFAULT, offset, &skipped, into.data()));
  return skipped;
}

}  // namespace shardtensor::internal

#endif
