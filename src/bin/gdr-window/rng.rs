//! Random numbers that are the same for the same seed.

use std::hash::{DefaultHasher, Hash, Hasher};

pub struct Rng(DefaultHasher);

impl Rng {
    pub fn new(seed: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        seed.hash(&mut hasher);
        Self(hasher)
    }

    pub fn below(&mut self, bound: u64) -> u64 {
        self.0.write_u8(0);
        self.0.finish() % bound
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last as u64 + 1) as usize);
        }
    }
}
