"""What dnnjit remembers: plans, compiled kernels and tuning records, in a store on disk and in bundles."""

from dnnjit.cache.bundle import Bundle, bundle_paths, current_bundles, pack_bundle, read_bundle, write_bundle
from dnnjit.cache.lookup import CacheInfo, Key, binaries_for, binary_for, cache_info, count, find, fingerprint
from dnnjit.cache.store import Entry, Store, current_store

__all__ = [
    "Bundle",
    "CacheInfo",
    "Entry",
    "Key",
    "Store",
    "binaries_for",
    "binary_for",
    "bundle_paths",
    "cache_info",
    "count",
    "current_bundles",
    "current_store",
    "find",
    "fingerprint",
    "pack_bundle",
    "read_bundle",
    "write_bundle",
]
