/* A circular list whose links are fields of its items. The head is a link with no item. */
#ifndef LIST_H
#define LIST_H

#include <stddef.h>

struct link {
    struct link *previous, *next;
    void *item;
};

static inline void list_init(struct link *head) {
    *head = (struct link){head, head, NULL};
}

static inline void list_append(struct link *head, struct link *link, void *item) {
    *link = (struct link){head->previous, head, item};
    head->previous->next = link;
    head->previous = link;
}

/* Does nothing to a link that is in no list. */
static inline void list_remove(struct link *link) {
    if (!link->next)
        return;
    link->previous->next = link->next;
    link->next->previous = link->previous;
    *link = (struct link){0};
}

/* The item after a link or a head, or null at the end. */
static inline void *list_next(const struct link *link) {
    return link->next->item;
}

#endif
