//! Holds the bindings to the layouts and values that libgdrapi is compiled with on 64-bit Linux.
#![cfg(target_pointer_width = "64")]

use std::mem::{offset_of, transmute};

use gdrcopy_sys::{
    gdr_attr_t, gdr_info_v1_t, gdr_info_v2_t, gdr_map_flags_t, gdr_mapping_type_t, gdr_mh_t,
    gdr_pin_flags_t, gdr_t,
};

macro_rules! assert_info_head {
    ($info:ty) => {
        assert_eq!(align_of::<$info>(), 8);
        assert_eq!(offset_of!($info, va), 0);
        assert_eq!(offset_of!($info, mapped_size), 8);
        assert_eq!(offset_of!($info, page_size), 16);
        assert_eq!(offset_of!($info, tm_cycles), 24);
        assert_eq!(offset_of!($info, cycles_per_ms), 32);
        assert_eq!(offset_of!($info, _bitfield_1), 36);
    };
}

#[test]
fn handles_are_one_word() {
    assert_eq!(size_of::<gdr_t>(), 8);
    assert_eq!((size_of::<gdr_mh_t>(), align_of::<gdr_mh_t>()), (8, 8));
}

#[test]
fn info_v1_is_40_bytes() {
    assert_eq!(size_of::<gdr_info_v1_t>(), 40);
    assert_info_head!(gdr_info_v1_t);
}

#[test]
fn info_v2_appends_the_mapping_type() {
    assert_eq!(size_of::<gdr_info_v2_t>(), 48);
    assert_info_head!(gdr_info_v2_t);
    assert_eq!(offset_of!(gdr_info_v2_t, mapping_type), 40);
    assert_eq!(size_of::<gdr_mapping_type_t>(), 4);
}

#[test]
#[cfg(target_endian = "little")]
fn mapped_is_bit_0_and_wc_mapping_is_bit_1() {
    for (bits, expected) in [(0b01, (1, 0)), (0b10, (0, 1)), (0b1111_1100, (0, 0))] {
        let mut bytes = [0_u8; 48];
        bytes[36] = bits;
        // SAFETY: the struct holds only integers, so any 48 bytes are a valid value.
        let info = unsafe { transmute::<[u8; 48], gdr_info_v2_t>(bytes) };
        assert_eq!((info.mapped(), info.wc_mapping()), expected);
    }
}

#[test]
fn enumerators_have_the_librarys_values() {
    let mapping_types = [
        gdr_mapping_type_t::GDR_MAPPING_TYPE_NONE,
        gdr_mapping_type_t::GDR_MAPPING_TYPE_WC,
        gdr_mapping_type_t::GDR_MAPPING_TYPE_CACHING,
        gdr_mapping_type_t::GDR_MAPPING_TYPE_DEVICE,
    ];
    assert_eq!(mapping_types.map(|value| value.0), [0, 1, 2, 3]);

    let pin_flags = [
        gdr_pin_flags_t::GDR_PIN_FLAG_DEFAULT,
        gdr_pin_flags_t::GDR_PIN_FLAG_FORCE_PCIE,
    ];
    assert_eq!(pin_flags.map(|value| value.0), [0, 1]);

    let map_flags = [
        gdr_map_flags_t::GDR_MAP_FLAG_DEFAULT,
        gdr_map_flags_t::GDR_MAP_FLAG_REQ_WC_MAPPING,
        gdr_map_flags_t::GDR_MAP_FLAG_REQ_CACHE_MAPPING,
        gdr_map_flags_t::GDR_MAP_FLAG_REQ_DEVICE_MAPPING,
    ];
    assert_eq!(map_flags.map(|value| value.0), [0, 1, 2, 3]);

    let attributes = [
        gdr_attr_t::GDR_ATTR_USE_PERSISTENT_MAPPING,
        gdr_attr_t::GDR_ATTR_SUPPORT_PIN_FLAG_FORCE_PCIE,
        gdr_attr_t::GDR_ATTR_USING_DMA_BUF_MMAP,
    ];
    assert_eq!(attributes.map(|value| value.0), [1, 2, 3]);
}
