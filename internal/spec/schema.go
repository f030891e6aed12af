package spec

import (
	"encoding/json"
	"slices"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/sublet/sublet/internal/core/fleet"
)

// key is one key of a definition. The reader, the JSON Schema and the reference all come from these.
type key struct {
	name  string
	shape shape
	read  func(value)
	about string
}

// table holds the keys of one map.
type table []key

func (t table) keys() keys {
	known := keys{}
	for _, k := range t {
		known[k.name] = k.read
	}
	return known
}

func (t table) without(names ...string) table {
	return slices.DeleteFunc(t, func(k key) bool { return slices.Contains(names, k.name) })
}

// nest makes a key whose value is a map with keys of its own.
func (r *reader) nest(name, example string, inner table, about string) key {
	return key{name, inner.shape, func(v value) { r.read(v, example, inner.keys()) }, about}
}

// andThen adds to what reading the key does.
func (k key) andThen(next func()) key {
	read := k.read
	k.read = func(v value) { read(v); next() }
	return k
}

type schema = map[string]any

// shape gives the JSON Schema of a value. It is a function so that reading a file builds none.
type shape func() schema

func typed(types ...string) shape { return func() schema { return schema{"type": types} } }

func oneOf(words ...string) shape { return func() schema { return schema{"enum": words} } }

func either(a, b shape) shape { return func() schema { return schema{"anyOf": []schema{a(), b()}} } }

// listOf also takes one item alone, as the reader does.
func listOf(item shape) shape {
	return either(func() schema { return schema{"type": "array", "items": item()} }, item)
}

func mapOf(item shape) shape {
	return func() schema { return schema{"type": "object", "additionalProperties": item()} }
}

func wordsOf(enum protoreflect.Enum) shape {
	return func() schema {
		var words []string
		for n := 1; n < enum.Descriptor().Values().Len(); n++ {
			words = append(words, fleet.WordOf(enum.Descriptor(), protoreflect.EnumNumber(n)))
		}
		return oneOf(words...)()
	}
}

var (
	// The reader takes a number or a truth value as the text that was typed.
	aText     = typed("string", "number", "boolean")
	someTexts = listOf(aText)
	aNumber   = typed("number")
	aSize     = typed("string")
	aTruth    = either(typed("boolean"), oneOf("yes", "no", "on", "off"))
)

func aCount() schema    { return schema{"type": "integer", "minimum": 0} }
func aDuration() schema { return schema{"anyOf": []schema{{"type": "string"}, {"const": 0}}} }
func anyValue() schema  { return schema{} }

func (t table) shape() schema {
	properties := schema{}
	for _, k := range t {
		property := k.shape()
		property["description"], properties[k.name] = k.about, property
	}
	return schema{"type": "object", "properties": properties, "additionalProperties": false}
}

// Schema returns the JSON Schema of the files that Parse reads. It checks keys and types, and leaves values to Parse.
func Schema() ([]byte, error) {
	definitions, cases := schema{}, []schema{}
	for _, kind := range kinds {
		known, _ := new(reader).kindKeys(kind, newDefinition())
		definitions[kind] = known.shape()
		cases = append(cases, schema{
			"if":   schema{"properties": schema{"kind": schema{"const": kind}}, "required": []string{"kind"}},
			"then": schema{"$ref": "#/definitions/" + kind},
		})
	}
	definitions["definition"] = schema{
		"type": "object", "required": []string{"kind"}, "properties": schema{"kind": oneOf(kinds...)()}, "allOf": cases,
	}
	one := schema{"$ref": "#/definitions/definition"}
	text, err := json.MarshalIndent(schema{
		// Editors know this draft best.
		"$schema":     "http://json-schema.org/draft-07/schema#",
		"title":       "Files for sublet apply",
		"if":          schema{"type": "array"},
		"then":        schema{"items": one},
		"else":        one,
		"definitions": definitions,
	}, "", "  ")
	return append(text, '\n'), err
}
