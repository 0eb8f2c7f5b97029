//! Judges a request to GitHub's API by its method, its path and its GraphQL operation.

use std::io::{Read, Seek};

use aforge_core::{GitHubAccess, wildcard};
use hyper::{Method, Request};

use super::outbound::SpooledBody;

pub(super) const API_HOST: &str = "api.github.com:443";
const MAX_GRAPHQL_LEN: u64 = 1 << 20;
/// These open, edit or discuss an issue or a pull request, as `gh pr create` and `gh pr comment` do.
const ADDING_MUTATIONS: &str = "createPullRequest updatePullRequest markPullRequestReadyForReview requestReviews \
    requestReviewsByLogin createIssue closeIssue reopenIssue updateIssue addComment updateIssueComment addPullRequestReviewThreadReply \
    addLabelsToLabelable addAssigneesToAssignable replaceActorsForAssignable addReaction";
/// These are the like for the REST API. Each path follows `/repos/OWNER/NAME/`, and `*` stands for a number.
const ADDING_ROUTES: [(Method, &str); 9] = [
    (Method::POST, "pulls"),
    (Method::POST, "pulls/*/requested_reviewers"),
    (Method::POST, "pulls/*/comments"),
    (Method::POST, "pulls/*/comments/*/replies"),
    (Method::POST, "issues/*/comments"),
    (Method::PATCH, "issues/*"),
    (Method::PATCH, "pulls/*"),
    (Method::PATCH, "issues/comments/*"),
    (Method::PATCH, "pulls/comments/*"),
];

/// Returns the access that `request` needs, or `None` if only a person can allow it.
pub(super) fn access_for(request: &mut Request<SpooledBody>) -> Option<GitHubAccess> {
    let (method, path) = (request.method(), request.uri().path());
    if [Method::GET, Method::HEAD].contains(method) {
        return request.body().is_empty().then_some(GitHubAccess::Read);
    }
    if request.uri().query().is_some() {
        return None;
    }
    if method == Method::POST && path == "/graphql" {
        let file = &mut request.body_mut().file;
        let body: serde_json::Result<serde_json::Value> =
            serde_json::from_reader(std::io::BufReader::new(file.by_ref().take(MAX_GRAPHQL_LEN)));
        file.rewind().ok()?;
        return access_for_graphql(body.ok()?.get("query")?.as_str()?);
    }
    let route = path
        .strip_prefix("/repos/")
        .filter(|rest| !rest.contains("..") && !rest.contains('%'))?
        .splitn(3, '/')
        .nth(2)?;
    let is_part =
        |(wanted, part): (&str, &str)| wanted == part || (wildcard(wanted, part) && part.parse::<u64>().is_ok());
    let is_route = |pattern: &str| {
        pattern.split('/').count() == route.split('/').count() && pattern.split('/').zip(route.split('/')).all(is_part)
    };
    ADDING_ROUTES.iter().any(|(wanted, pattern)| wanted == method && is_route(pattern)).then_some(GitHubAccess::Add)
}

/// gh puts its texts in variables. So a mutation with a string or a comment in it need not be read, and the brackets of any
/// other can simply be counted.
fn access_for_graphql(document: &str) -> Option<GitHubAccess> {
    if !document.contains("mutation") {
        return Some(GitHubAccess::Read);
    }
    if document.contains(['"', '#', '\\']) || document.contains("...") {
        return None;
    }
    let (mut braces, mut parentheses) = (0_u32, 0_u32);
    let mut fields = String::new();
    for c in document.chars() {
        match c {
            '(' => parentheses += 1,
            ')' => parentheses = parentheses.checked_sub(1)?,
            '{' => braces += 1,
            '}' => braces = braces.checked_sub(1)?,
            _ => {}
        }
        let is_in_field = braces == 1 && parentheses == 0 && (c.is_alphanumeric() || c == '_');
        fields.push(if is_in_field { c } else { ' ' });
    }
    let is_adding = |field: &str| ADDING_MUTATIONS.split_whitespace().any(|known| known == field);
    fields.split_whitespace().all(is_adding).then_some(GitHubAccess::Add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mutation_whose_every_field_adds_is_taken_for_adding() {
        for (document, expected) in [
            ("query { viewer { login } }", Some(GitHubAccess::Read)),
            (
                "mutation C($input:AddCommentInput!){addComment(input: $input){commentEdge{node{url}}}}",
                Some(GitHubAccess::Add),
            ),
            ("mutation { addComment(input: {a: $a}) { id } mergePullRequest(input: $b) { id } }", None),
            ("mutation { addComment: deleteRef(input: $a) { id } }", None),
            ("mutation { addComment(input: \"(\") { id } deleteRef(input: \")\") { id } }", None),
            ("mutation { ...F } fragment F on Mutation { deleteRef { id } }", None),
            ("query { a } mutation { deleteRef { id } }", None),
        ] {
            assert_eq!(access_for_graphql(document), expected, "{document}");
        }
    }
}
