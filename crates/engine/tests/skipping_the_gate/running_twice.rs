fn twice(authorized: aforge_engine::Authorized) -> [aforge_engine::Authorized; 2] {
    [authorized.clone(), authorized]
}

fn main() {}
