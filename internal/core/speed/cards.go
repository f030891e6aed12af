package speed

import (
	"math"
	"slices"
	"strings"
)

// card is what a maker's data sheet says of a model, roughly: the dense 16-bit teraflops that training gets of it, and
// its memory's bandwidth in GB/s.
type card struct{ teraflops, bandwidth float64 }

// reference is the card that rates 100.
var reference = cards["A100"]

// cards has some whole families too, so that an old card that is not listed does not pass for a new one.
var cards = map[string]card{
	"GT": {1, 40}, "GTX": {5, 200}, "Quadro": {4, 150}, "K80": {4, 240}, "M40": {7, 288}, "M60": {5, 160},

	"GTX 1070": {6.5, 256}, "GTX 1080": {9, 320}, "GTX 1080 Ti": {11, 484}, "TITAN X": {11, 480}, "TITAN Xp": {12, 548},
	"P4": {5.5, 192}, "P40": {12, 346}, "P100": {19, 732}, "Quadro P5000": {9, 288}, "Quadro P6000": {12, 432},

	"V100": {112, 900}, "V100S": {130, 1134}, "TITAN V": {110, 653}, "Quadro GV100": {118, 870},

	"T400": {2, 80}, "T600": {3, 160}, "T1000": {5, 160}, "T4": {65, 320}, "TITAN RTX": {130, 672},
	"RTX 2060": {26, 336}, "RTX 2070": {30, 448}, "RTX 2080": {40, 448}, "RTX 2080 Ti": {54, 616},
	"Quadro RTX 4000": {57, 416}, "Quadro RTX 5000": {89, 448}, "Quadro RTX 6000": {130, 672},
	"Quadro RTX 8000": {130, 672},

	"RTX 3050": {18, 224}, "RTX 3060": {25, 360}, "RTX 3070": {41, 448}, "RTX 3080": {60, 760}, "RTX 3090": {71, 936},
	"RTX A400": {11, 96}, "RTX A1000": {27, 192}, "RTX A2000": {32, 288}, "RTX A4000": {77, 448},
	"RTX A4500": {95, 640}, "RTX A5000": {111, 768}, "RTX A6000": {155, 768},
	"A2": {18, 200}, "A10": {125, 600}, "A10G": {70, 600}, "A30": {165, 933}, "A40": {150, 696}, "A100": {312, 1555},

	"RTX 4060": {30, 272}, "RTX 4070": {58, 504}, "RTX 4080": {97, 717}, "RTX 4090": {165, 1008},
	"RTX 2000 Ada": {48, 224}, "RTX 4000 Ada": {107, 360}, "RTX 5000 Ada": {261, 576}, "RTX 6000 Ada": {364, 960},
	"L4": {121, 300}, "L40": {181, 864}, "L40S": {362, 864},

	"H100": {990, 3350}, "H100 PCIe": {756, 2000}, "H200": {990, 4800}, "GH200": {990, 4000},

	"RTX 5060": {38, 448}, "RTX 5070": {62, 672}, "RTX 5080": {113, 960}, "RTX 5090": {210, 1792},
	"RTX PRO 6000": {500, 1792}, "B200": {2250, 8000},
}

// ratings are the geometric mean of the two, since real work is held back by each in turn.
var ratings = func() map[string]uint32 {
	rated := map[string]uint32{}
	for model, c := range cards {
		rated[model] = uint32(math.Round(100 * math.Sqrt(c.teraflops/reference.teraflops*c.bandwidth/reference.bandwidth)))
	}
	return rated
}()

// rate gives the figure of the entry with the most words that a model's name has in a row, or 0. Whole words keep an
// A100 apart from an A10.
func rate(model string, figures map[string]uint32) (figure uint32) {
	name, most := words(model), 0
	for entry, own := range figures {
		wanted := words(entry)
		for i := 0; i+len(wanted) <= len(name); i++ {
			if slices.Equal(name[i:i+len(wanted)], wanted) && (len(wanted) > most || len(wanted) == most && own > figure) {
				figure, most = own, len(wanted)
			}
		}
	}
	return figure
}

func words(name string) []string {
	return strings.Fields(strings.ReplaceAll(strings.ToLower(name), "-", " "))
}
