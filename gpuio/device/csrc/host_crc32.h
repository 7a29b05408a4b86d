/* Computes CRC-32 on the host. */
#pragma once

#include "crc32.h"

/* Returns the term of a piece of host memory. Any thread may call this. */
uint32_t host_crc32_term(Crc32Piece);
