// Products by AMX. In a build without it, TileSetup does nothing.
#pragma once

#include "../narrow_product.h"

namespace normopt {

// It reads and writes whole tiles of 16 rows.
NarrowMultiplier multiplier_by_amx(Element element);

// While one lives, its thread may multiply by tiles.
class TileSetup {
public:
    TileSetup(const TileSetup&) = delete;
#if defined(__AVX512F__) && !defined(NORMOPT_OLD_ASSEMBLER)
    explicit TileSetup(bool needed);
    ~TileSetup();

private:
    const bool needed_;
#else
    explicit TileSetup(bool) {}
#endif
};

}  // namespace normopt
