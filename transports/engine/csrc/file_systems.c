/* What the engine knows of each kind of file system. Python gets the same list from
 * `_engine.local_file_systems`. */
#define _GNU_SOURCE
#include <linux/magic.h>
#include <sys/statfs.h>

#include "engine.h"

enum {
    ZFS_MAGIC = 0x2fc12fc1, /* ZFS is not part of Linux, so the kernel's headers lack it. */
    /* Linux has no larger block. A larger figure from statfs is a preferred size for transfers. */
    MAX_BLOCK_BYTES = 64 << 10,
};

const LocalFileSystem local_file_systems[] = {
    {"ext2", EXT2_SUPER_MAGIC, ORDINARY_CACHE},
    {"ext3", EXT3_SUPER_MAGIC, ORDINARY_CACHE},
    {"ext4", EXT4_SUPER_MAGIC, ORDINARY_CACHE},
    {"xfs", XFS_SUPER_MAGIC, ORDINARY_CACHE},
    {"btrfs", BTRFS_SUPER_MAGIC, ORDINARY_CACHE},
    {"f2fs", F2FS_SUPER_MAGIC, ORDINARY_CACHE},
    {"zfs", ZFS_MAGIC, ORDINARY_CACHE},
    {"tmpfs", TMPFS_MAGIC, TMPFS_CACHE},
    {"devtmpfs", TMPFS_MAGIC, TMPFS_CACHE},
    {"overlay", OVERLAYFS_SUPER_MAGIC, OVERLAY_CACHE},
    {0},
};

void file_identify_file_system(File *file) {
    struct statfs system;
    file->write_alignment = MAX(getpagesize(), BLOCK_BYTES);
    if (fstatfs(file->fd, &system)) return;
    if (system.f_bsize > 0 && system.f_bsize <= MAX_BLOCK_BYTES && powerof2(system.f_bsize))
        file->write_alignment = MAX(file->write_alignment, (uint32_t)system.f_bsize);
    for (const LocalFileSystem *known = local_file_systems; known->name; known++) {
        if (known->magic != (uint32_t)system.f_type) continue;
        file->local = true;
        file->cache_kind = known->cache_kind;
    }
}
