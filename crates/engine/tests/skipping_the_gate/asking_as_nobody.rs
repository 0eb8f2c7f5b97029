fn nobody() -> aforge_engine::Principal {
    Default::default()
}

fn main() {}
