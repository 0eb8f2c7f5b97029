//! Resources keep their own addresses, since tools' results link to them. This finds the organ for an address.

use std::collections::HashSet;
use std::sync::Arc;

use rmcp::model::{Resource, ResourceTemplate};

use crate::organ::FederatedServer;
use crate::{Federation, Offers};

/// `aforge://ORGAN/ADDRESS` names one organ's resource, where two have the same address.
const SCHEME: &str = "aforge://";

impl Federation {
    pub async fn resources(&self) -> Vec<Resource> {
        apart(&self.known_offers().await, |offers| &offers.resources, |resource| &mut resource.uri)
    }

    pub async fn resource_templates(&self) -> Vec<ResourceTemplate> {
        apart(&self.known_offers().await, |offers| &offers.templates, |template| &mut template.uri_template)
    }

    /// Also gives the organ's own address. A result can link to a resource that no list has, so at last the scheme decides.
    pub(crate) fn organ_of_resource<'u>(&self, uri: &'u str) -> Option<(&Arc<FederatedServer>, &'u str)> {
        if let Some((organ, own)) = uri.strip_prefix(SCHEME).and_then(|rest| rest.split_once('/')) {
            return Some((self.organ(organ)?, own));
        }
        let closeness = |known: &String| match known.split_once('{') {
            _ if known == uri => Some(usize::MAX),
            Some((start, _)) if uri.starts_with(start) => Some(start.len() + 1),
            _ => (known.split(':').next() == uri.split(':').next()).then_some(0),
        };
        let closest = |offers: &Offers| {
            let listed = offers.resources.iter().map(|resource| &resource.uri);
            listed.chain(offers.templates.iter().map(|template| &template.uri_template)).filter_map(closeness).max()
        };
        let scored = self.organs.iter().rev().filter_map(|organ| Some((closest(&organ.state().offers)?, organ)));
        scored.max_by_key(|(score, _)| *score).map(|(_, organ)| (organ, uri))
    }
}

/// Of two organs with the same address, the first keeps it.
fn apart<T: Clone>(all: &[Arc<Offers>], items: fn(&Offers) -> &Vec<T>, address: fn(&mut T) -> &mut String) -> Vec<T> {
    let mut taken = HashSet::from(["arifos://floors".to_owned()]);
    let owned = all.iter().flat_map(|offers| items(offers).iter().map(|item| (&offers.organ, item.clone())));
    let set_apart = |(organ, mut item): (&String, T)| {
        let own = address(&mut item);
        if own.starts_with(SCHEME) || !taken.insert(own.clone()) {
            *own = format!("{SCHEME}{organ}/{own}");
        }
        item
    };
    owned.map(set_apart).collect()
}
