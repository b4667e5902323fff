# Builds and installs the C library, the drop-in libgdrapi and the NIXL plug-in. Without a C++
# compiler, that last one is left out. Rust users need only cargo.
#
#     make install [PREFIX=/usr/local] [LIBDIR=PREFIX/lib] [DESTDIR=]

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
ifeq ($(origin CXX),default)
CXX = c++
endif
PROFILE = release
FEATURES =

version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
soname := libgdr_window.so.$(firstword $(subst ., ,$(version)))
built := $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)
lib := $(DESTDIR)$(LIBDIR)
include_from_lib := $(shell realpath -ms --relative-to="$(LIBDIR)" "$(PREFIX)/include")
fill_in := sed -e 's|@PREFIX@|$(PREFIX)|' -e 's|@LIBDIR@|$(LIBDIR)|' -e 's|@VERSION@|$(version)|' \
	-e 's|@SONAME@|$(soname)|' -e 's|@INCLUDE_FROM_LIB@|$(include_from_lib)|'

plugin := $(built)/libgdr_window_nixl.so

.PHONY: all install

all:
	$(CARGO) rustc --package gdr-window --lib --crate-type cdylib,staticlib --profile $(PROFILE) \
		--no-default-features --features "capi $(FEATURES)" --target-dir "$(CARGO_TARGET_DIR)"
	$(CARGO) build --package gdr-window-gdrapi --profile $(PROFILE) --target-dir "$(CARGO_TARGET_DIR)"
ifneq ($(shell command -v $(firstword $(CXX))),)
	$(CARGO) build --package gdr-window-nixl --profile $(PROFILE) --target-dir "$(CARGO_TARGET_DIR)"
else
	@rm -f "$(plugin)"
	@echo "The NIXL plug-in is left out, since the C++ compiler $(CXX) is not installed."
endif

# Under sudo there is often no cargo, and then this installs what `make` built.
# The drop-in has folders of its own, so that it never hides NVIDIA's libgdrapi by accident.
install: $(if $(shell command -v $(CARGO)),all)
	install -D -m 755 "$(built)/libgdr_window.so" "$(lib)/libgdr_window.so.$(version)"
	ln -sf libgdr_window.so.$(version) "$(lib)/$(soname)"
	ln -sf $(soname) "$(lib)/libgdr_window.so"
	install -m 644 "$(built)/libgdr_window.a" "$(lib)"
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include" include/gdr_window.h
	$(fill_in) include/gdr_window.pc.in | install -D -m 644 /dev/stdin "$(lib)/pkgconfig/gdr_window.pc"
	for name in config config-version; do \
		$(fill_in) include/gdr_window-$$name.cmake.in | \
			install -D -m 644 /dev/stdin "$(lib)/cmake/gdr_window/gdr_window-$$name.cmake" || exit; \
	done
	install -D -m 755 "$(built)/libgdrapi.so" "$(lib)/gdr-window/libgdrapi.so.2"
	ln -sf libgdrapi.so.2 "$(lib)/gdr-window/libgdrapi.so"
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include/gdr-window" gdrapi/include/gdrapi.h
	test ! -e "$(plugin)" || install -D -m 755 "$(plugin)" "$(lib)/gdr-window/nixl/libplugin_GDRW.so"
