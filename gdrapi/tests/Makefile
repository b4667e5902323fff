# Builds the clients of an installed drop-in libgdrapi. They run on a GPU or on the doubles.
#
#     make -C gdrapi/tests OUT=FOLDER [PREFIX=/usr/local] [LIBDIR=PREFIX/lib] [LDFLAGS=-LFOLDER_OF_LIBCUDA]

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
OUT ?= ../../target/gdrapi-clients
CFLAGS ?= -g -O2

flags := -std=c11 -D_GNU_SOURCE -Wall -Wextra -Wpedantic -Werror -pthread -I$(PREFIX)/include/gdr-window
drop_in := -L$(LIBDIR)/gdr-window -lgdrapi

.PHONY: all
all: $(OUT)/cases $(OUT)/reload $(OUT)/scaling $(OUT)/sliding

$(OUT)/cases: main.c queries.c pins.c copies.c handles.c faults.c guest.c
$(OUT)/reload: main.c reload.c
$(OUT)/scaling: scaling.c
$(OUT)/sliding: sliding.c
$(OUT)/reload: drop_in :=

$(OUT)/cases $(OUT)/reload $(OUT)/scaling $(OUT)/sliding: support.c $(wildcard *.h)
	mkdir -p $(OUT)
	$(CC) $(flags) $(CFLAGS) $(filter %.c,$^) $(LDFLAGS) $(drop_in) -l:libcuda.so.1 -ldl -o $@
