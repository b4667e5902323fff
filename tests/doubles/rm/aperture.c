/* The BAR1 aperture of each GPU, as RM's maps spend it: in runs of pages, lowest address first. */
#include "rm.h"

#include <stdlib.h>

#define SMALL_APERTURE (256 * MIB)
/* The driver holds the last page, and the rest of this at the start. */
#define DRIVER_OWN_BYTES (4 * MIB)

/* What maps have taken, by offset in the aperture. Each owner is a space. */
static struct ranges taken[MAX_GPUS];
static uint64_t taken_bytes[MAX_GPUS];
static struct space *spaces;
/* A map that takes no BAR1 still needs a token of its own. */
static uint64_t next_coherent_token = UINT64_C(1) << 48;

static uint64_t total_bytes(void) {
    return (uint64_t)double_knob(KNOB_BAR1_BYTES);
}

static uint64_t page_size(void) {
    return total_bytes() > SMALL_APERTURE ? 2 * MIB : GPU_PAGE;
}

static uint64_t less(uint64_t value, uint64_t amount) {
    return value - smaller(value, amount);
}

uint64_t aperture_address(int gpu) {
    return (uint64_t)(gpu + 1) << 40;
}

static uint64_t free_bytes(int gpu) {
    uint64_t others = (uint64_t)double_knob(KNOB_TENANT_BYTES) + pins_bar1_bytes(gpu);
    uint64_t used = DRIVER_OWN_BYTES + taken_bytes[gpu] + others;
    return round_down(less(total_bytes(), used), page_size());
}

/* A walk over the free runs. The tenant and gdrcopy's pins have the highest pages that no map has,
 * so the walk ends once it has seen all the free bytes. */
struct walk {
    int gpu;
    uint64_t left;
    uint64_t start, size; /* of the present run */
};

static struct walk walk_begin(int gpu) {
    return (struct walk){gpu, free_bytes(gpu), DRIVER_OWN_BYTES - page_size(), 0};
}

static bool walk_next(struct walk *walk) {
    if (walk->left == 0)
        return false;
    const struct ranges *set = &taken[walk->gpu];
    walk->start = ranges_first_gap(set, walk->start + walk->size, page_size(), page_size());
    size_t next = ranges_seek(set, walk->start);
    walk->size = walk->left;
    if (next < set->length)
        walk->size = smaller(walk->size, set->items[next].start - walk->start);
    walk->left -= walk->size;
    return true;
}

static uint64_t longest_allowed_run(void) {
    uint64_t limit = (uint64_t)double_knob(KNOB_BAR1_LARGEST_RUN);
    return limit ? round_down(limit, page_size()) : UINT64_MAX;
}

struct aperture_figures aperture_figures(int gpu) {
    uint64_t largest = 0;
    for (struct walk walk = walk_begin(gpu); walk_next(&walk);)
        if (walk.size > largest)
            largest = walk.size;
    return (struct aperture_figures){total_bytes(), free_bytes(gpu),
                                     smaller(largest, longest_allowed_run())};
}

/* The BAR1 bytes that a view needs. Without BAR1, maps go over a coherent link. */
static uint64_t footprint(struct view view) {
    if (total_bytes() == 0)
        return 0;
    return round_up(view.offset + view.length, page_size()) - round_down(view.offset, page_size());
}

static struct space *shared_space(struct view view) {
    if (rm_branch() < 580)
        return NULL;
    for (struct space *space = spaces; space; space = space->next)
        if (!space->split && space->view.memory == view.memory &&
            space->view.offset == view.offset && space->view.length == view.length &&
            space->view.access == view.access)
            return space;
    return NULL;
}

bool aperture_has_room(struct view view) {
    struct aperture_figures figures = aperture_figures(view.memory->gpu);
    uint64_t room = rm_branch() >= 565 ? figures.free : figures.largest_run;
    return footprint(view) <= room || shared_space(view);
}

static void count(int gpu, long bytes) {
    taken_bytes[gpu] += (uint64_t)bytes;
    count_with_peak(COUNT_RM_MAPPED_BYTES, COUNT_RM_PEAK_MAPPED_BYTES, bytes);
}

/* Takes the first run that is long enough, or else the lowest runs. Returns the first offset. */
static uint64_t take_runs(struct space *space, int gpu, uint64_t size) {
    space->split = size > aperture_figures(gpu).largest_run;
    uint64_t first = 0, needed = size;
    for (struct walk walk = walk_begin(gpu); needed > 0 && walk_next(&walk);) {
        if (!space->split && walk.size < size)
            continue;
        if (needed == size)
            first = walk.start;
        uint64_t part = smaller(needed, walk.size);
        ranges_insert(&taken[gpu], walk.start, part, space);
        needed -= part;
    }
    count(gpu, (long)size);
    double_add(COUNT_RM_SPLIT_MAPS, space->split);
    return first;
}

struct space *aperture_take(struct view view) {
    struct space *space = shared_space(view);
    if (space) {
        space->references++;
        return space;
    }
    space = double_new(sizeof *space);
    *space = (struct space){.view = view, .references = 1, .next = spaces};
    spaces = space;
    int gpu = view.memory->gpu;
    uint64_t size = footprint(view);
    if (size == 0) {
        space->token = next_coherent_token;
        next_coherent_token += GPU_PAGE;
    } else {
        uint64_t first = take_runs(space, gpu, size);
        space->token = aperture_address(gpu) + first + view.offset % page_size();
    }
    return space;
}

void aperture_give_back(struct space *space) {
    if (--space->references > 0)
        return;
    int gpu = space->view.memory->gpu;
    for (size_t i = taken[gpu].length; i-- > 0;) {
        struct range run = taken[gpu].items[i];
        if (run.owner == space) {
            ranges_remove(&taken[gpu], run.start);
            count(gpu, -(long)run.size);
        }
    }
    struct space **link = &spaces;
    while (*link != space)
        link = &(*link)->next;
    *link = space->next;
    free(space);
}
