// Checks a proof, and an export against the proof's checkpoint, with Go's own transparency-log code.
//
// Usage: verifier PROOF EXPORT LEDGER_KEY [WITNESS_KEY]
package main

import (
	"bytes"
	"crypto/ed25519"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

type proof struct {
	Checkpoint string
	Entries    []struct {
		Index     int64
		Entry     string
		Inclusion tlog.RecordProof
	}
	Since *struct {
		Checkpoint  string
		Consistency tlog.TreeProof
	}
}

// witness verifies cosignature/v1, as C2SP's tlog-cosignature has it.
type witness struct {
	name string
	id   uint32
	key  ed25519.PublicKey
}

func (w witness) Name() string    { return w.name }
func (w witness) KeyHash() uint32 { return w.id }
func (w witness) Verify(text, signature []byte) bool {
	signed := fmt.Sprintf("cosignature/v1\ntime %d\n%s", binary.BigEndian.Uint64(signature), text)
	return ed25519.Verify(w.key, []byte(signed), signature[8:])
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func open(checkpoint string, signer note.Verifier) tlog.Tree {
	lines := strings.Split(must(note.Open([]byte(checkpoint), note.VerifierList(signer))).Text, "\n")
	return tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64)), Hash: must(tlog.ParseHash(lines[2]))}
}

func main() {
	var given proof
	check(json.Unmarshal(must(os.ReadFile(os.Args[1])), &given))
	ledger := must(note.NewVerifier(os.Args[3]))
	tree := open(given.Checkpoint, ledger)
	for _, each := range given.Entries {
		check(tlog.CheckRecord(each.Inclusion, tree.N, tree.Hash, each.Index, tlog.RecordHash([]byte(each.Entry))))
	}
	if given.Since != nil {
		old := open(given.Since.Checkpoint, ledger)
		check(tlog.CheckTree(given.Since.Consistency, tree.N, tree.Hash, old.N, old.Hash))
	}
	for _, key := range os.Args[4:] {
		parts := strings.SplitN(key, "+", 3)
		id := uint32(must(strconv.ParseUint(parts[1], 16, 32)))
		open(given.Checkpoint, witness{parts[0], id, must(base64.StdEncoding.DecodeString(parts[2]))[1:]})
	}

	var stored []tlog.Hash
	reader := tlog.HashReaderFunc(func(indexes []int64) (hashes []tlog.Hash, _ error) {
		for _, index := range indexes {
			hashes = append(hashes, stored[index])
		}
		return
	})
	for number, line := range bytes.Split(must(os.ReadFile(os.Args[2])), []byte("\n"))[:tree.N] {
		stored = append(stored, must(tlog.StoredHashes(int64(number), line, reader))...)
	}
	if must(tlog.TreeHash(tree.N, reader)) != tree.Hash {
		log.Fatal("the export is not the checkpoint's tree")
	}
	fmt.Println("accepted", len(given.Entries), "entries")
}
