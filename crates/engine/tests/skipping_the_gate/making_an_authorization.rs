fn forge(genuine: aforge_engine::Authorized) -> aforge_engine::Authorized {
    aforge_engine::Authorized { grant: None, ..genuine }
}

fn main() {}
