use mlx5_direct::{Access, Part, ProtectionDomain, Region};

pub fn by_deref(region: &Region) -> &[u8] {
    region //~ E0308
}

pub fn by_index(region: &Region) -> &[u8] {
    &region[..8] //~ E0608
}

pub fn by_as_ref(region: &Region) -> &[u8] {
    AsRef::<[u8]>::as_ref(region) //~ E0277
}

pub fn through_a_part(part: &Part<Region>) -> &[u8] {
    part //~ E0308
}

pub fn through_its_owner(pd: &ProtectionDomain, memory: Vec<u8>) -> u8 {
    let _region = pd.register(memory, Access::REMOTE_WRITE);
    memory[0] //~ E0382
}

pub fn through_a_borrow(pd: &ProtectionDomain) {
    let mut memory = [0; 8];
    let _region = pd.register(&mut memory[..], Access::REMOTE_WRITE); //~ E0597
}

pub fn a_copy_is_allowed(region: &Region, into: &mut [u8]) -> bool {
    region.read_at(0, into).is_ok()
}
